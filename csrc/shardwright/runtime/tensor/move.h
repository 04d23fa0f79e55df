#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/reshard/plan.h"
#include "shardwright/core/reshard/routes.h"
#include "shardwright/runtime/comm/device_mesh.h"

namespace shardwright {

// A reshard plan with this rank's share of the work laid out, ready to run many times.
class Move {
 public:
  // Cached by thread.
  static std::shared_ptr<const Move> between(const LayoutRef& from, const DeviceMesh& from_mesh,
                                             const LayoutRef& to, const DeviceMesh& to_mesh);

  Move(LayoutRef from, const DeviceMesh& from_mesh, LayoutRef to, const DeviceMesh& to_mesh);

  const LayoutRef& from() const { return from_; }
  const LayoutRef& to() const { return to_; }
  const Shape& local_shape() const { return local_shape_; }
  ReshardPlan plan() const;

  // How many leading steps are all-reduces that together leave nothing pending. They treat all
  // elements alike, so their result can be shared between views.
  size_t reduction_steps() const { return reduction_steps_; }

  // Runs the steps [first, last). The result may be a view of `local`, and is not to be written.
  // A rank without a shard cannot tell from it whether the others' are offloaded to the host.
  at::Tensor run(at::Tensor local, size_t first = 0, size_t last = SIZE_MAX,
                 bool is_on_host = false) const;

 private:
  struct Stage {
    Step step;
    const DeviceMesh* from_mesh = nullptr;
    const DeviceMesh* to_mesh = nullptr;
    Shape local_shape;
    RankRoutes routes;
    // Where the new shard begins in the old one, if it is a view of it.
    std::optional<Shape> view_start;
    std::string description;
  };

  static Stage prepare(const Step& step, const DeviceMesh& from_mesh, const DeviceMesh& to_mesh);
  static at::Tensor run_stage(const Stage& stage, at::Tensor local, bool is_on_host);

  LayoutRef from_;
  LayoutRef to_;
  Shape local_shape_;
  std::vector<Stage> stages_;
  size_t reduction_steps_ = 0;
};

using MoveRef = std::shared_ptr<const Move>;

}  // namespace shardwright
