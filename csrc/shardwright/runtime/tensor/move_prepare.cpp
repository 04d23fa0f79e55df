#include <algorithm>
#include <map>

#include "shardwright/runtime/tensor/move.h"

namespace shardwright {
namespace {

bool have_same_ranks(const DeviceMesh& first, const DeviceMesh& second) {
  return first.grid().size() == second.grid().size() &&
         std::ranges::all_of(first.grid().ranks(),
                             [&](int rank) { return second.grid().index_of(rank).has_value(); });
}

}  // namespace

MoveRef Move::between(const LayoutRef& from, const DeviceMesh& from_mesh, const LayoutRef& to,
                      const DeviceMesh& to_mesh) {
  constexpr size_t kMostCached = 4096;
  thread_local std::map<std::array<const void*, 4>, MoveRef> cache;
  thread_local uint64_t epoch = 0;
  if (const uint64_t now = Communicator::planning_epoch(); std::exchange(epoch, now) != now)
    cache.clear();
  const std::array<const void*, 4> key{from.get(), &from_mesh, to.get(), &to_mesh};
  if (const auto known = cache.find(key); known != cache.end()) return known->second;
  MoveRef move = std::make_shared<const Move>(from, from_mesh, to, to_mesh);
  if (cache.size() >= kMostCached) cache.clear();
  return cache[key] = std::move(move);
}

Move::Move(LayoutRef from, const DeviceMesh& from_mesh, LayoutRef to, const DeviceMesh& to_mesh)
    : from_(std::move(from)),
      to_(std::move(to)),
      local_shape_(to_->local_shape(to_mesh.coordinate())) {
  // mesh["tp"] is a different mesh in each slice, so ranks can agree on a plan only for the whole.
  const bool lifts = &from_mesh != &to_mesh && !have_same_ranks(from_mesh, to_mesh);
  const DeviceMesh& source = lifts ? from_mesh.root() : from_mesh;
  const DeviceMesh& target = lifts ? to_mesh.root() : to_mesh;
  const auto mesh_of = [&](const Mesh* grid) -> const DeviceMesh& {
    return grid == &source.grid() ? source : target;
  };
  bool only_reductions = true;
  for (const Step& step :
       plan_reshard(lifts ? on_axes(*from_, from_mesh.root_axes()) : from_, source.grid(),
                    lifts ? on_axes(*to_, to_mesh.root_axes()) : to_, target.grid(),
                    source.communicator()->network())) {
    stages_.push_back(prepare(step, mesh_of(step.from_mesh), mesh_of(step.to_mesh)));
    only_reductions = only_reductions && step.kind == StepKind::kAllReduce;
    if (only_reductions && step.to->pending().empty()) reduction_steps_ = stages_.size();
  }
}

ReshardPlan Move::plan() const {
  ReshardPlan plan;
  for (const Stage& stage : stages_) plan.push_back(stage.step);
  return plan;
}

Move::Stage Move::prepare(const Step& step, const DeviceMesh& from_mesh,
                          const DeviceMesh& to_mesh) {
  Stage stage{step, &from_mesh, &to_mesh, step.to->local_shape(to_mesh.coordinate()),
              Routes(step).of(from_mesh.rank())};
  if (step.communicates()) {
    stage.description = to_string(step);
  } else if (step.from->dims() == step.to->dims() && step.from->ragged() == step.to->ragged() &&
             !step.changes_mesh()) {
    stage.view_start = Shape(stage.local_shape.size());
  } else if (step.kind == StepKind::kSlice && !step.from->ragged() && !step.to->ragged()) {
    stage.view_start = start_within(footprint_of(*step.from, from_mesh.coordinate()),
                                    footprint_of(*step.to, to_mesh.coordinate()));
  }
  return stage;
}

}  // namespace shardwright
