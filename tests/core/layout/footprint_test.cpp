#include <gtest/gtest.h>

#include "../support.h"

namespace shardwright::testing {
namespace {

TEST(Footprint, OverlapsNameEachCommonElementOnce) {
  std::mt19937 random(2);
  const Mesh mesh = Mesh::of_shape({4, 3});
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<Footprint> footprints;
    std::vector<Shape> held;
    for (int side = 0; side < 2; ++side) {
      const LayoutRef layout = random_layout(random, mesh, {12, 5, 4});
      const Coordinate coordinate = mesh.coordinate_at(below(random, mesh.size()));
      footprints.push_back(footprint_of(*layout, coordinate));
      held.push_back(positions_held(*layout, coordinate));
      ASSERT_LE(footprints[side].count, layout->largest_local_count());
    }
    const std::vector<Overlap> overlaps = intersect(footprints[0], footprints[1]);
    Shape sent = offsets_of(overlaps, &Overlap::source);
    Shape received = offsets_of(overlaps, &Overlap::target);
    for (int64_t& offset : sent) offset = held[0].at(offset);
    for (int64_t& offset : received) offset = held[1].at(offset);
    ASSERT_EQ(sent, received);
    Shape common;
    std::ranges::set_intersection(held[0], held[1], std::back_inserter(common));
    std::ranges::sort(sent);
    ASSERT_EQ(sent, common);
    ASSERT_EQ(common_count(footprints[0], footprints[1]), std::ssize(common));
  }
}

TEST(Footprint, AStridedSplitIsOneCopy) {
  const LayoutRef strided =
      Layout::make({{whole_factor(1000), chunked_factor(8, {{0, 2, 1}})}, {whole_factor(3)}});
  const std::vector<Overlap> overlaps = intersect(
      footprint_of(*strided, {1}), footprint_of(*Layout::replicated(strided->shape()), {1}));
  ASSERT_EQ(overlaps.size(), 1);
  EXPECT_EQ(overlaps[0].size, (Shape{1000, 12}));
}

}  // namespace
}  // namespace shardwright::testing
