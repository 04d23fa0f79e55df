#include <gtest/gtest.h>

#include <random>

#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/checkpoint/json.h"
#include "shardwright/core/checkpoint/layout_json.h"
#include "shardwright/core/checkpoint/regions.h"
#include "shardwright/core/error.h"
#include "shardwright/core/layout/placement.h"

namespace shardwright {
namespace {

TEST(Checksum, IsCrc32cInAnyPieces) {
  EXPECT_EQ(crc32c("123456789"), 0xE3069283);
  std::mt19937 random(4);
  std::string bytes(40'001, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (size_t cut = 0; cut < 20; ++cut)
    EXPECT_EQ(crc32c(bytes.substr(cut), crc32c(bytes.substr(0, cut))), crc32c_portable(bytes));
}

TEST(Regions, OfAllRanksTileTheTensorAndTheirShards) {
  const Mesh mesh = Mesh::of_shape({2, 3});
  const Shape shape{5, 7, 3};
  for (const Placements& placements : std::vector<Placements>{
           {Shard{0}, Shard{1}}, {Shard{1}, Shard{1}}, {Shard{2}, RaggedShard{2, {2, 0, 3}}}}) {
    const LayoutRef layout = layout_from(placements, mesh, shape);
    EXPECT_EQ(layout_from_json(layout_to_json(*layout), shape, mesh.shape()), layout);
    for (const int64_t most : {1, 4, 1000}) {
      std::vector<Region> regions;
      for (int rank = 0; rank < mesh.size(); ++rank) {
        int64_t end = 0;
        for (const HeldRegion& held : regions_held(*layout, mesh.coordinate_at(rank), most)) {
          const int64_t count = element_count(shape_of_region(held.region));
          EXPECT_LE(count, most);
          EXPECT_EQ(held.offset, std::exchange(end, end + count));
          regions.push_back(held.region);
        }
      }
      EXPECT_NO_THROW(check_tiling(shape, regions));
    }
  }
}

TEST(Regions, ThatDoNotTileAreRefused) {
  for (const std::vector<Region>& regions :
       std::vector<std::vector<Region>>{{},
                                        {{{{0, 3}}}},
                                        {{{{0, 5}}}},
                                        {{{{-1, 3}}}},
                                        {{{{0, 2}}}, {{{1, 3}}}},
                                        {{{{2, 4}, {0, 2}}}}}) {
    EXPECT_THROW(check_tiling({4}, regions), Error);
  }
  EXPECT_THROW(check_tiling({1'000'000'000'000, 1'000'000'000'000}, {}), Error);
}

TEST(Json, KeepsWhatPythonWrote) {
  const std::string text = R"({"b":[-1208925819614629174706176,1e-08,true,null],)"
                           R"("a":"\u00e9\ud800\ud83d\ude00\n\"\\\u007f","":{}})";
  EXPECT_EQ(Json::parse(text).dump(), text);
  EXPECT_EQ(Json::parse(R"( "\u00e9\ud83d\ude00\/" )").string(), "é😀/");
  for (size_t size = 0; size < text.size(); ++size)
    EXPECT_THROW(Json::parse(text.substr(0, size)), Error);
  EXPECT_THROW(Json::parse(std::string(100'000, '[')), Error);
  EXPECT_THROW(Json(std::string("\xff")).dump(), Error);
}

}  // namespace
}  // namespace shardwright
