#include <gtest/gtest.h>

#include "../support.h"
#include "shardwright/core/error.h"
#include "shardwright/core/sharding/buckets.h"
#include "shardwright/core/sharding/flat.h"
#include "shardwright/core/sharding/fusion.h"

namespace shardwright::testing {
namespace {

TEST(Flat, EachRanksPieceIsOneStretchOfTheBuffer) {
  std::mt19937 random(4);
  const AxisPart shards{0, 4, 1};
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<LayoutRef> layouts;
    for (int count = 1 + below(random, 5); count > 0; --count) {
      layouts.push_back(Layout::make({{random_split(random, 1 + below(random, 9), {{1, 2, 1}})},
                                      {whole_factor(1 + below(random, 4))}}));
    }
    const int64_t alignment = trial % 2 == 0 ? 1 : 4;
    const std::vector<LayoutRef> flattened = flatten_over(layouts, shards, alignment);
    for (int model_rank = 0; model_rank < 2; ++model_rank) {
      const auto [tensors, bounds] = lay_out_flat(flattened, {0, model_rank}, alignment);
      ASSERT_TRUE(std::ranges::is_sorted(bounds));
      int64_t end = 0;
      for (size_t index = 0; index < flattened.size(); ++index) {
        ASSERT_EQ(tensors[index].begin, round_up(end, alignment));
        end = tensors[index].end;
        ASSERT_EQ(tensors[index].size(),
                  element_count(flattened[index]->block_shape({0, model_rank})));
        for (int rank = 0; rank < shards.size; ++rank) {
          const Range own = flattened[index]->ragged_range({rank, model_rank});
          ASSERT_TRUE(own.size() == 0 || (tensors[index].begin + own.begin >= bounds[rank] &&
                                          tensors[index].begin + own.end <= bounds[rank + 1]));
        }
      }
    }
  }
}

TEST(Flat, PaddingMakesThePiecesEqual) {
  const AxisPart shards{0, 3, 1};
  const std::vector layouts{Layout::replicated(Shape{3, 3}), Layout::replicated(Shape{2})};
  EXPECT_EQ(lay_out_flat(flatten_over(layouts, shards), {0}).bounds, (Shape{0, 4, 8, 12}));
  const FlatBuffer aligned = lay_out_flat(flatten_over(layouts, shards, 8), {0}, 8);
  EXPECT_EQ(aligned.bounds, (Shape{0, 8, 16, 24}));
  EXPECT_EQ(aligned.tensors, (std::vector<Range>{{0, 9}, {16, 18}}));
}

TEST(Flat, JobsAreDealtOutEvenly) {
  EXPECT_EQ(deal_out_jobs({1, 5, 2, 2}, 2), (std::vector{1, 0, 1, 1}));
}

TEST(Fusion, PositionsNameEachBucketsLastGradient) {
  const Shape bytes{8, 8, 8, 8, 32};
  EXPECT_EQ(assign_buckets({true, {0, 2}, {}}, bytes), (std::vector{0, 1, 1, 2, 2}));
  EXPECT_EQ(assign_buckets({true, {}, {25, 25}}, bytes), (std::vector{0, 0, 1, 1, 2}));
  EXPECT_TRUE(assign_buckets({}, bytes).empty());
  EXPECT_THROW(assign_buckets({true, {5}, {}}, bytes), Error);
}

TEST(Buckets, CloseAtTheirLimitAndKeepGroupsLabelsAndLateGradientsApart) {
  const Parts all{{0, 4, 1}};
  const std::vector<BucketSlot> slots{
      {all, 0, 4, 3}, {all, 0, 4, 1, -1, true}, {all, 0, 4, 5},     {{{0, 2, 2}}, 0, 4, 1},
      {all, 0, 4, 5}, {all, 0, 4, 99, 0},       {all, 0, 4, 99, 0}, {all, 0, 4, 2}};
  std::vector<std::vector<std::pair<size_t, int64_t>>> found;
  for (const BucketLayout& bucket : lay_out_buckets(slots, 12, 48, 4))
    found.push_back(bucket.slots);
  EXPECT_EQ(found,
            (decltype(found){
                {{0, 0}}, {{2, 0}, {4, 8}}, {{3, 0}}, {{5, 0}, {6, 100}}, {{7, 0}}, {{1, 0}}}));
}

}  // namespace
}  // namespace shardwright::testing
