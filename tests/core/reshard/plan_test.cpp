#include "shardwright/core/reshard/plan.h"

#include <gtest/gtest.h>

#include <set>

#include "../support.h"
#include "shardwright/core/layout/placement.h"
#include "shardwright/core/reshard/cost.h"
#include "simulator.h"

namespace shardwright::testing {
namespace {

// Slow enough for the few elements of a test to outweigh latency, as a real tensor's do.
Network slow_network() { return {{{2, {5e-6, 1e6}}, {.link = {15e-6, 1e5}}}}; }

void check_plan(const LayoutRef& from, const Mesh& from_mesh, const LayoutRef& to,
                const Mesh& to_mesh, const Network& network) {
  const ReshardPlan plan = plan_reshard(from, from_mesh, to, to_mesh, network);
  const Simulation simulation = simulate(plan, from, from_mesh, to, to_mesh);
  ASSERT_EQ(simulation.fault, "") << to_string(plan, 4);
  if (!from->pending().empty()) return;
  for (const auto& [rank, peak] : simulation.peak) {
    ASSERT_LE(peak, 2 * simulation.own.at(rank)) << to_string(plan, 4);
  }
  if (&from_mesh != &to_mesh || from_mesh.size() > kMostRanksPricedExactly) return;
  ASSERT_LE(estimate_seconds(plan),
            direct_exchange_seconds(*from, *to, from_mesh, network) * (1 + 1e-9))
      << to_string(from_mesh) << "\n"
      << to_string(plan, 4);
}

// Each axis replicates, splits either dimension, is ragged, or holds a pending sum or maximum. The
// axes come in every order.
std::vector<LayoutRef> every_layout(const Mesh& mesh, const Shape& shape) {
  constexpr int kUses = 6;
  std::vector<LayoutRef> layouts;
  Parts axes = mesh.all_axes();
  const auto use_count = static_cast<int>(std::pow(kUses, axes.size()));
  do {
    for (int uses = 0; uses < use_count; ++uses) {
      std::array<Parts, 2> splits;
      std::vector<Pending> pending;
      std::optional<Ragged> ragged;
      int rest = uses;
      for (const AxisPart& axis : axes) {
        const int use = std::exchange(rest, rest / kUses) % kUses;
        if (use < 2) splits.at(use).push_back(axis);
        if (use == 2 || use == 3)
          pending.push_back({use == 2 ? ReduceOp::kSum : ReduceOp::kMax, {axis}});
        if (use == 4) ragged = {axis, 2, Shape(axis.size, 1)};
      }
      if (ragged) ragged->units[0] = 2;
      const LayoutRef layout = Layout::make(
          {{chunked_factor(shape[0], splits[0])}, {chunked_factor(shape[1], splits[1])}}, pending,
          ragged);
      if (std::ranges::count(layouts, layout) == 0) layouts.push_back(layout);
    }
  } while (std::ranges::next_permutation(axes, {}, &AxisPart::axis).found);
  return layouts;
}

TEST(Reshard, EveryPairOfLayoutsOnUpToEightRanks) {
  const std::vector<std::vector<int>> shapes{
      {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}, {2, 2}, {2, 3}, {3, 2}, {2, 4}, {4, 2}, {2, 2, 2}};
  for (const std::vector<int>& shape : shapes) {
    const Mesh mesh = Mesh::of_shape(shape);
    // One dimension divides, and the other leaves ranks with little or nothing.
    const std::vector<LayoutRef> layouts = every_layout(mesh, {mesh.size(), 3});
    for (const LayoutRef& from : layouts) {
      for (const LayoutRef& to : layouts) {
        ASSERT_NO_FATAL_FAILURE(check_plan(from, mesh, to, mesh, slow_network()));
      }
    }
  }
}

TEST(Reshard, RandomLayoutsOnLargerAndDifferentMeshes) {
  std::mt19937 random(3);
  const std::vector<Mesh> meshes{Mesh::of_shape({4}),       Mesh::of_shape({2, 2}),
                                 Mesh::of_shape({2, 3, 2}), Mesh({4}, {3, 1, 2, 0}),
                                 Mesh({3}, {5, 2, 9}),      Mesh::of_shape({4, 6}),
                                 Mesh::of_shape({1}),       Mesh::of_shape({6, 2, 4})};
  const std::vector<Shape> shapes{{6, 5}, {24}, {4, 2, 6}, {12, 8}, {2, 0}};
  for (int trial = 0; trial < 6000; ++trial) {
    const Mesh& from = meshes[below(random, meshes.size())];
    const Mesh& to = trial % 3 == 0 ? meshes[below(random, meshes.size())] : from;
    const Shape& shape = shapes[below(random, shapes.size())];
    const LayoutRef source = random_layout(random, from, shape);
    ASSERT_NO_FATAL_FAILURE(check_plan(source, from, random_layout(random, to, shape), to,
                                       trial % 2 == 0 ? slow_network() : one_host()));
  }
}

// A reduction holds two shares of what it reduces, so here the bound needs shards that divide.
TEST(Reshard, ReductionsStayWithinTwiceTheShards) {
  for (const Mesh& mesh : {Mesh::of_shape({2, 2}), Mesh::of_shape({2, 3})}) {
    const std::vector<LayoutRef> layouts = every_layout(mesh, {12, 12});
    for (const LayoutRef& from : layouts) {
      for (const LayoutRef& to : layouts) {
        if (from->ragged()) continue;
        const ReshardPlan plan = plan_reshard(from, to, mesh);
        const Simulation simulation = simulate(plan, from, mesh, to, mesh);
        for (const auto& [rank, peak] : simulation.peak) {
          ASSERT_LE(peak, 2 * simulation.own.at(rank)) << to_string(plan, 4);
        }
      }
    }
  }
}

TEST(Reshard, TheSimulatorNoticesAWrongPlan) {
  const Mesh mesh = Mesh::of_shape({2, 2});
  const LayoutRef from = layout_from({Partial{ReduceOp::kMax}, Partial{}}, mesh, Shape{8});
  const LayoutRef to = Layout::replicated(from->shape());
  ReshardPlan plan = plan_reshard(from, to, mesh);
  ASSERT_EQ(plan.size(), 2);
  std::swap(plan[0].parts, plan[1].parts);
  std::swap(plan[0].reduce, plan[1].reduce);
  EXPECT_EQ(simulate(plan, from, mesh, to, mesh).fault, "the value changed");
}

std::string steps_between(const Placements& from, const Mesh& from_mesh, const Placements& to,
                          const Mesh& to_mesh, const Network& network = one_host()) {
  const Shape shape{4096, 4096};
  std::string names;
  for (const Step& step : plan_reshard(layout_from(from, from_mesh, shape), from_mesh,
                                       layout_from(to, to_mesh, shape), to_mesh, network)) {
    names += (names.empty() ? "" : " ") + std::string(to_string(step.kind));
  }
  return names;
}

constexpr Shard kRows{0};
constexpr Shard kColumns{1};

TEST(Reshard, NamedCollectivesWhereTheyFit) {
  const Mesh mesh = Mesh::of_shape({4, 4});
  const auto steps = [&](const Placements& from, const Placements& to) {
    return steps_between(from, mesh, to, mesh);
  };
  const Replicate whole;
  const Partial sum;
  EXPECT_EQ(steps({whole, whole}, {kRows, kColumns}), "slice");
  EXPECT_EQ(steps({kRows, kRows}, {whole, whole}), "all_gather");
  EXPECT_EQ(steps({whole, kRows}, {whole, kColumns}), "all_to_all");
  EXPECT_EQ(steps({kRows, kColumns}, {kColumns, kRows}), "permute");
  EXPECT_EQ(steps({kRows, whole}, {whole, kRows}), "permute");
  EXPECT_EQ(steps({sum, sum}, {whole, whole}), "all_reduce");
  EXPECT_EQ(steps({sum, sum}, {whole, kRows}), "reduce_scatter all_reduce");
  EXPECT_EQ(steps({sum, whole}, {whole, kRows}), "slice all_reduce");
  EXPECT_EQ(steps({Partial{ReduceOp::kMax}, sum}, {kRows, kRows}), "reduce_scatter reduce_scatter");
  EXPECT_EQ(steps({sum, kRows}, {RaggedShard{2, {1, 0, 2, 1}}, kRows}), "reduce_scatter");
  EXPECT_EQ(steps({kRows, sum}, {sum, sum}), "make_pending");
}

TEST(Reshard, TheLinksDecide) {
  const Mesh one({1}, {0});
  const Mesh four({4}, {4, 5, 6, 7});
  EXPECT_EQ(steps_between({Replicate{}}, one, {Replicate{}}, four, network_of_hosts(4)),
            "exchange all_gather");
  const Network far_apart{{{4, {1, 1e11}}, {.link = {1, 1e11}}}};
  EXPECT_EQ(steps_between({Replicate{}}, one, {Replicate{}}, four, far_apart), "exchange");
}

}  // namespace
}  // namespace shardwright::testing
