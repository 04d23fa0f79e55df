#pragma once

#include <c10/core/Device.h>

#include "shardwright/core/layout/mesh.h"
#include "shardwright/runtime/comm/group.h"

namespace shardwright {

// A mesh as one rank of a running job sees it.
class DeviceMesh {
 public:
  // Meshes are interned and never freed, so a tensor needs only a pointer to its own.
  static const DeviceMesh& get(const std::shared_ptr<Communicator>& communicator, Mesh grid,
                               c10::Device device);

  const Mesh& grid() const { return grid_; }
  c10::Device device() const { return device_; }
  int rank() const { return communicator_->rank(); }
  const std::shared_ptr<Communicator>& communicator() const { return communicator_; }

  // A rank outside the mesh runs the same program on shape-only shards, as if at the origin.
  bool is_member() const { return is_member_; }
  const Coordinate& coordinate() const { return coordinate_; }

  // The ranks that differ from this one only within `parts`.
  const Group& group_along(const Parts& parts) const;
  const DeviceMesh& sub_mesh(const std::vector<int>& axes) const;

 private:
  DeviceMesh(std::shared_ptr<Communicator> communicator, Mesh grid, c10::Device device);

  std::shared_ptr<Communicator> communicator_;
  Mesh grid_;
  c10::Device device_;
  bool is_member_;
  Coordinate coordinate_;
};

}  // namespace shardwright
