#include "shardwright/runtime/comm/device_mesh.h"

#include <algorithm>

#include "shardwright/core/error.h"

namespace shardwright {

DeviceMesh::DeviceMesh(std::shared_ptr<Communicator> communicator, Mesh grid, c10::Device device)
    : communicator_(std::move(communicator)),
      grid_(std::move(grid)),
      device_(device),
      is_member_(grid_.index_of(rank()).has_value()),
      coordinate_(grid_.coordinate_at(grid_.index_of(rank()).value_or(0))) {}

const DeviceMesh& DeviceMesh::get(const std::shared_ptr<Communicator>& communicator, Mesh grid,
                                  c10::Device device) {
  if (std::ranges::max(grid.ranks()) >= communicator->rank_count()) {
    fail("the ", to_string(grid), " does not fit a job of ", communicator->rank_count(), " ranks");
  }
  static std::mutex mutex;
  static auto* const meshes = new std::vector<const DeviceMesh*>();
  const std::scoped_lock lock(mutex);
  for (const DeviceMesh* mesh : *meshes) {
    if (mesh->communicator_ == communicator && mesh->grid_ == grid && mesh->device_ == device) {
      return *mesh;
    }
  }
  return *meshes->emplace_back(new DeviceMesh(communicator, std::move(grid), device));
}

const Group& DeviceMesh::group_along(const Parts& parts) const {
  return communicator_->group(is_member_ ? grid_.ranks_along(parts, coordinate_)
                                         : std::vector<int>{rank()});
}

const DeviceMesh& DeviceMesh::sub_mesh(const std::vector<int>& axes) const {
  return get(communicator_, grid_.sub_mesh(axes, coordinate_), device_);
}

}  // namespace shardwright
