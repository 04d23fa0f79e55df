#include <gtest/gtest.h>

#include "../support.h"
#include "shardwright/core/error.h"
#include "shardwright/core/layout/placement.h"

namespace shardwright::testing {
namespace {

constexpr AxisPart kTwo{0, 2, 1};
constexpr AxisPart kFour{0, 4, 1};
constexpr AxisPart kMajor{0, 2, 2};

TEST(Ranks, AreDescribedInFewWords) {
  EXPECT_EQ(describe_ranks({0, 2, 4, 5, 7}), "[0, 2, 4, 5, 7]");
  EXPECT_EQ(describe_ranks({0, 4, 5, 6, 7, 8}), "[0, 4-8]");
  EXPECT_EQ(describe_ranks({1, 9, 17, 25, 33, 34}), "[1-33 by 8, 34]");
}

TEST(Parts, DigitsOfOneAxis) {
  EXPECT_FALSE(overlap({kMajor}, {kTwo}));
  EXPECT_TRUE(overlap({kFour}, {kTwo}));
  EXPECT_EQ(without({kFour}, {kTwo}), Parts{kMajor});
  EXPECT_EQ(united({kTwo}, {kMajor}), Parts{kFour});
  EXPECT_EQ(without({{0, 3, 2}}, {{0, 2, 3}}), std::nullopt);
}

TEST(Mesh, GroupsFollowTheRankOrder) {
  const Mesh mesh({2, 2}, {3, 1, 2, 0}, {"dp", "tp"});
  EXPECT_EQ(mesh.coordinate_of(2), (Coordinate{1, 0}));
  EXPECT_EQ(mesh.ranks_along({mesh.whole_axis(0)}, {1, 1}), (std::vector{1, 0}));
  EXPECT_EQ(mesh.sub_mesh({1, 0}, {0, 0}).ranks(), (std::vector{3, 2, 1, 0}));
  EXPECT_THROW(Mesh({2}, {1, 1}), Error);
  EXPECT_THROW(Mesh({3}, {0, 1}), Error);
}

TEST(Factor, ChunksAxisByAxis) {
  EXPECT_EQ(chunk(10, 4, 3), (Range{9, 10}));
  EXPECT_EQ(sizes_of(chunked_factor(5, {kFour})), (Shape{2, 2, 1, 0}));
  EXPECT_EQ(sizes_of(chunked_factor(5, {kTwo, {1, 2, 1}})), (Shape{2, 1, 1, 1}));
}

TEST(Layout, OneDistributionHasOnePointer) {
  EXPECT_EQ(Layout::make({{chunked_factor(3, {kTwo}), whole_factor(64)}}),
            Layout::make({{sized_factor({kTwo}, {128, 64})}}));
  EXPECT_EQ(Layout::make({{chunked_factor(2, {kMajor}), chunked_factor(6, {kTwo})}}),
            Layout::make({{chunked_factor(12, {kFour})}}));
  EXPECT_NE(Layout::make({{whole_factor(3), chunked_factor(4, {kTwo})}}),
            Layout::make({{chunked_factor(12, {kTwo})}}));
  EXPECT_THROW(Layout::make({{chunked_factor(4, {kFour})}}, {{ReduceOp::kSum, {kTwo}}}), Error);
}

TEST(Layout, RaggedRanges) {
  const LayoutRef layout =
      layout_from({RaggedShard{1, {2, 0, 3}}}, Mesh::of_shape({3}), Shape{10, 3});
  EXPECT_EQ(layout->ragged_range({0}), (Range{0, 12}));
  EXPECT_EQ(layout->ragged_range({1}).size(), 0);
  EXPECT_EQ(layout->ragged_range({2}), (Range{12, 30}));
}

TEST(Layout, PlacementsExpressOnlyChunks) {
  const Mesh mesh = Mesh::of_shape({2, 2});
  const Placements placements{Shard{1}, Partial{ReduceOp::kMax}};
  EXPECT_EQ(placements_of(*layout_from(placements, mesh, Shape{3, 5}), mesh), placements);
  EXPECT_EQ(placements_of(*Layout::make({{sized_factor({kTwo}, {2, 3})}}), mesh), std::nullopt);
  EXPECT_EQ(placements_of(*Layout::make({{chunked_factor(8, {{1, 2, 1}, kTwo})}}), mesh),
            std::nullopt);
}

TEST(DimLayout, UnflattenKeepsWhatEachRankHolds) {
  std::mt19937 random(1);
  const Mesh mesh = Mesh::of_shape({4, 3});
  int successes = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const LayoutRef flat = Layout::make(random_layout(random, mesh, {24})->dims());
    const Shape extents = std::vector<Shape>{{2, 12}, {4, 6}, {3, 8}, {2, 1, 3, 4}}[trial % 4];
    const auto dims = unflatten(flat->dims()[0], extents);
    if (!dims) continue;
    successes += flat->is_split() ? 1 : 0;
    for (int index = 0; index < mesh.size(); ++index) {
      ASSERT_EQ(positions_held(*Layout::make(*dims), mesh.coordinate_at(index)),
                positions_held(*flat, mesh.coordinate_at(index)));
    }
  }
  EXPECT_GT(successes, 200);
  EXPECT_EQ(unflatten({chunked_factor(6, {kTwo})}, {3, 2}), std::nullopt);
}

}  // namespace
}  // namespace shardwright::testing
