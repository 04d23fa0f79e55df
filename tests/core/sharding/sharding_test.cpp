#include <gtest/gtest.h>

#include "../support.h"
#include "shardwright/core/error.h"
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
    const std::vector<LayoutRef> flattened = flatten_over(layouts, shards);
    for (int model_rank = 0; model_rank < 2; ++model_rank) {
      const Shape bounds = piece_bounds(flattened, shards, {0, model_rank});
      for (int rank = 0; rank < shards.size; ++rank) {
        int64_t begin = 0;
        int64_t next = bounds[rank];
        for (const LayoutRef& layout : flattened) {
          const Range own = layout->ragged_range({rank, model_rank});
          ASSERT_TRUE(own.size() == 0 || begin + own.begin == next);
          next += own.size();
          begin += element_count(layout->block_shape({rank, model_rank}));
        }
        ASSERT_EQ(next, bounds[rank + 1]);
      }
    }
  }
}

TEST(Flat, OnlyTheLastPieceIsShort) {
  const AxisPart shards{0, 3, 1};
  const auto flattened =
      flatten_over({Layout::replicated(Shape{3, 3}), Layout::replicated(Shape{2})}, shards);
  EXPECT_EQ(piece_bounds(flattened, shards, {0}), (Shape{0, 4, 8, 11}));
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

}  // namespace
}  // namespace shardwright::testing
