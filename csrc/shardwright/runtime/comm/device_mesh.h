#pragma once

#include <c10/core/Device.h>

#include "shardwright/core/context/split.h"
#include "shardwright/core/layout/mesh.h"
#include "shardwright/runtime/comm/communicator.h"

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
  // The ranks that run the same program as this one on the same data.
  const Group& lockstep_group() const {
    return group_along(grid_.parts_besides(independent_parts()));
  }

  const DeviceMesh& sub_mesh(const std::vector<int>& axes) const;
  // The mesh that this one is a slice of, or itself, and which of its axes these are.
  const DeviceMesh& root() const { return root_ != nullptr ? *root_ : *this; }
  const std::vector<int>& root_axes() const { return root_axes_; }

  // The same ranks as one stage of a pipeline on `job`, all of whose ranks run one program between
  // steps. They are its *observers*: they too get its whole values, and its data from their first
  // rank.
  const DeviceMesh& as_stage_of(const DeviceMesh& job) const;
  // Null for any other mesh, and while the stage runs apart from the others.
  const DeviceMesh* observers() const { return runs_apart() ? nullptr : observers_; }
  // Whether it is a pipeline's stage, and the current step is running it.
  bool runs_apart() const;

  // The same ranks, of which neighbours on the first axis share each sequence. It is part of the
  // mesh so that attention finds it in its operands, whenever and on whichever thread it runs.
  const DeviceMesh& with_context(const ContextSplit& context) const;
  const ContextSplit& context() const { return context_; }
  // Those of some data-parallel parts along which ranks have different samples.
  Parts replica_parts_in(const Parts& data_parts) const;

  // Those along which the replicas of the current step each run a program of their own.
  const Parts& independent_parts() const;

 private:
  DeviceMesh(std::shared_ptr<Communicator> communicator, Mesh grid, c10::Device device,
             const DeviceMesh* root, std::vector<int> root_axes);
  static const DeviceMesh& intern(DeviceMesh mesh);

  std::shared_ptr<Communicator> communicator_;
  Mesh grid_;
  c10::Device device_;
  bool is_member_;
  Coordinate coordinate_;
  const DeviceMesh* root_;
  std::vector<int> root_axes_;
  const DeviceMesh* observers_ = nullptr;
  ContextSplit context_;
};

}  // namespace shardwright
