#include "shardwright/runtime/comm/device_mesh.h"

#include <algorithm>
#include <list>
#include <numeric>

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/step_context.h"

namespace shardwright {

DeviceMesh::DeviceMesh(std::shared_ptr<Communicator> communicator, Mesh grid, c10::Device device,
                       const DeviceMesh* root, std::vector<int> root_axes)
    : communicator_(std::move(communicator)),
      grid_(std::move(grid)),
      device_(device),
      is_member_(grid_.index_of(rank()).has_value()),
      coordinate_(grid_.coordinate_at(grid_.index_of(rank()).value_or(0))),
      root_(root),
      root_axes_(std::move(root_axes)) {}

const DeviceMesh& DeviceMesh::intern(DeviceMesh mesh) {
  static std::mutex mutex;
  static auto* const meshes = new std::list<DeviceMesh>();
  const std::scoped_lock lock(mutex);
  for (const DeviceMesh& known : *meshes) {
    if (known.communicator_ == mesh.communicator_ && known.root_ == mesh.root_ &&
        known.root_axes_ == mesh.root_axes_ && known.grid_ == mesh.grid_ &&
        known.device_ == mesh.device_ && known.observers_ == mesh.observers_ &&
        known.context_ == mesh.context_) {
      return known;
    }
  }
  return meshes->emplace_back(std::move(mesh));
}

const DeviceMesh& DeviceMesh::get(const std::shared_ptr<Communicator>& communicator, Mesh grid,
                                  c10::Device device) {
  if (std::ranges::max(grid.ranks()) >= communicator->rank_count()) {
    fail("the ", to_string(grid), " does not fit a job of ", communicator->rank_count(), " ranks");
  }
  if (!device.is_cpu()) communicator->monitor().guard_accelerator();
  std::vector<int> axes(grid.axis_count());
  std::iota(axes.begin(), axes.end(), 0);
  return intern({communicator, std::move(grid), device, nullptr, std::move(axes)});
}

const DeviceMesh& DeviceMesh::as_stage_of(const DeviceMesh& job) const {
  DeviceMesh stage(communicator_, grid_, device_, root_, root_axes_);
  stage.observers_ = &job;
  stage.context_ = context_;
  return intern(std::move(stage));
}

const DeviceMesh& DeviceMesh::with_context(const ContextSplit& context) const {
  if (context.head_ways < 1 || context.size % context.head_ways != 0 || context.size < 1 ||
      grid_.shape()[0] % context.size != 0)
    fail("cp=", context.size, " with ", context.head_ways, " ways of heads does not fit the ",
         to_string(grid_));
  DeviceMesh split(communicator_, grid_, device_, root_, root_axes_);
  split.observers_ = observers_;
  split.context_ = context;
  return intern(std::move(split));
}

Parts DeviceMesh::replica_parts_in(const Parts& data_parts) const {
  return without(data_parts, context_.parts()).value_or(Parts{});
}

const Group& DeviceMesh::group_along(const Parts& parts) const {
  // Finding it takes a fifth of a small sum's time, and neither meshes nor groups are ever freed.
  thread_local struct {
    const DeviceMesh* mesh = nullptr;
    Parts parts;
    const Group* group = nullptr;
  } last;
  if (last.mesh == this && last.parts == parts) return *last.group;
  const Group& group = communicator_->group(is_member_ ? grid_.ranks_along(parts, coordinate_)
                                                       : std::vector<int>{rank()});
  last = {this, parts, &group};
  return group;
}

bool DeviceMesh::runs_apart() const {
  const StepContext* step = observers_ != nullptr ? StepContext::current() : nullptr;
  return step != nullptr && step->mesh != nullptr && step->mesh->observers_ == observers_;
}

const Parts& DeviceMesh::independent_parts() const {
  static const Parts none;
  const StepContext* step = StepContext::current();
  return step != nullptr && step->data_mesh == this ? step->independent_parts : none;
}

const DeviceMesh& DeviceMesh::sub_mesh(const std::vector<int>& axes) const {
  Mesh grid = grid_.sub_mesh(axes, coordinate_);
  std::vector<int> root_axes = axes;
  for (int& axis : root_axes) axis = root_axes_[axis];
  if (root_axes == root().root_axes_) return root();
  return intern({communicator_, std::move(grid), device_, &root(), std::move(root_axes)});
}

}  // namespace shardwright
