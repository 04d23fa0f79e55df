#include "shardwright/core/reshard/plan.h"

#include <gtest/gtest.h>

#include <map>

#include "../support.h"
#include "shardwright/core/layout/placement.h"

namespace shardwright::testing {
namespace {

// By rank: the value that it holds at each global position.
using Elements = std::map<int64_t, int64_t>;
using Shards = std::map<int, Elements>;

Shards reduced(const Shards& shards, const Pending& pending, const Mesh& mesh) {
  Shards result = shards;
  for (int index = 0; index < mesh.size(); ++index) {
    const int rank = mesh.ranks()[index];
    for (const int member : mesh.ranks_along(pending.parts, mesh.coordinate_at(index))) {
      if (member == rank) continue;
      for (auto& [position, value] : result.at(rank)) {
        const int64_t other = shards.at(member).at(position);
        value = pending.reduce == ReduceOp::kSum ? value + other : std::max(value, other);
      }
    }
  }
  return result;
}

// Fails if replicas disagree.
Elements dense_value(Shards shards, const Layout& layout, const Mesh& mesh) {
  for (const Pending& pending : layout.pending()) shards = reduced(shards, pending, mesh);
  Elements dense;
  for (const auto& [rank, shard] : shards) {
    for (const auto& [position, value] : shard) {
      EXPECT_EQ(dense.emplace(position, value).first->second, value);
    }
  }
  return dense;
}

Shards initial_shards(const Layout& layout, const Mesh& mesh) {
  Shards shards;
  for (int index = 0; index < mesh.size(); ++index) {
    const Coordinate coordinate = mesh.coordinate_at(index);
    uint64_t share = 1;
    for (const Pending& pending : layout.pending()) {
      share = mix_hash(share, position_in(pending.parts, coordinate));
    }
    Elements& shard = shards[mesh.ranks()[index]];
    for (const int64_t position : positions_held(layout, coordinate)) {
      shard[position] = static_cast<int64_t>(mix_hash(share, position) % 100) - 50;
    }
  }
  return shards;
}

// A rank may take only what the step's own members hold.
Shards run_step(Shards shards, const Step& step, const Mesh& from_mesh, const Mesh& to_mesh) {
  if (step.kind == StepKind::kAllReduce || step.kind == StepKind::kReduceScatter) {
    shards = reduced(shards, {step.reduce, step.parts}, from_mesh);
  }
  Shards result;
  for (int index = 0; index < to_mesh.size(); ++index) {
    const int rank = to_mesh.ranks()[index];
    const Coordinate coordinate = to_mesh.coordinate_at(index);
    const bool moves = step.kind >= StepKind::kAllGather;
    Elements available;
    for (const int member :
         moves ? suppliers_of(rank, step, from_mesh, to_mesh) : std::vector{rank}) {
      for (const auto& entry : shards.at(member)) EXPECT_TRUE(available.insert(entry).second);
    }
    const bool is_zero = step.kind == StepKind::kMakePending && step.reduce == ReduceOp::kSum &&
                         position_in(step.parts, coordinate) > 0;
    Elements& shard = result[rank];
    for (const int64_t position : positions_held(*step.to, coordinate)) {
      shard[position] = is_zero ? 0 : available.at(position);
    }
  }
  return result;
}

void check_plan(const LayoutRef& from, const Mesh& from_mesh, const LayoutRef& to,
                const Mesh& to_mesh) {
  SCOPED_TRACE(to_string(*from, from_mesh) + " to " + to_string(*to, to_mesh));
  Shards shards = initial_shards(*from, from_mesh);
  const Elements expected = dense_value(shards, *from, from_mesh);
  LayoutRef current = from;
  const Mesh* mesh = &from_mesh;
  for (const Step& step : plan_reshard(from, from_mesh, to, to_mesh)) {
    ASSERT_EQ(step.from, current);
    const Mesh* next = step.kind == StepKind::kChangeMesh ? &to_mesh : mesh;
    shards = run_step(shards, step, *mesh, *next);
    current = step.to;
    mesh = next;
  }
  ASSERT_EQ(current, to);
  ASSERT_EQ(dense_value(shards, *to, to_mesh), expected);
}

TEST(Reshard, RandomLayoutsKeepTheirValue) {
  std::mt19937 random(3);
  const std::vector<Mesh> meshes{Mesh::of_shape({4}), Mesh::of_shape({2, 2}),
                                 Mesh::of_shape({2, 3, 2}), Mesh({4}, {3, 1, 2, 0}),
                                 Mesh({3}, {5, 2, 9})};
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    const Mesh& from = meshes[below(random, meshes.size())];
    const Mesh& to = trial % 3 == 0 ? meshes[below(random, meshes.size())] : from;
    const LayoutRef source = random_layout(random, from, {6, 5});
    check_plan(source, from, random_layout(random, to, {6, 5}), to);
  }
}

TEST(Reshard, NamedCollectivesWhereTheyFit) {
  const Mesh mesh = Mesh::of_shape({4});
  const auto kind = [&](const Placement& from, const Placement& to) {
    const Shape shape{6, 8};
    const ReshardPlan plan =
        plan_reshard(layout_from({from}, mesh, shape), layout_from({to}, mesh, shape), mesh);
    EXPECT_EQ(plan.size(), 1);
    return plan.at(0).kind;
  };
  const Shard rows{0};
  EXPECT_EQ(kind(Replicate{}, rows), StepKind::kSlice);
  EXPECT_EQ(kind(rows, Replicate{}), StepKind::kAllGather);
  EXPECT_EQ(kind(rows, Shard{1}), StepKind::kExchange);
  EXPECT_EQ(kind(Partial{}, Replicate{}), StepKind::kAllReduce);
  EXPECT_EQ(kind(Partial{}, rows), StepKind::kReduceScatter);
}

}  // namespace
}  // namespace shardwright::testing
