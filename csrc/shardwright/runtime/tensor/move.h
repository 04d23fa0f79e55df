#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/layout/boxes.h"
#include "shardwright/core/reshard/plan.h"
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
  bool is_empty() const { return stages_.empty(); }
  bool communicates() const;

  // How many leading steps are all-reduces that together leave nothing pending. They treat all
  // elements alike, so their result can be shared between views.
  size_t reduction_steps() const { return reduction_steps_; }

  // Runs the steps [first, last). The result may be a view of `local`, and is not to be written.
  at::Tensor run(at::Tensor local, size_t first = 0, size_t last = SIZE_MAX) const;

 private:
  using Overlaps = std::vector<Overlap>;

  struct Stage {
    Step step;
    Shape local_shape;
    // Ascending. The lists below have one entry for each.
    std::vector<int> members;
    std::vector<Overlaps> sent;
    std::vector<Overlaps> received;
    // What this rank has already.
    Overlaps kept;
    // The size to which all-gather and reduce-scatter pad each member's piece.
    int64_t piece_size = 0;
    // Whether the members' pieces, back to back, are just the larger shard.
    bool pieces_are_contiguous = false;
  };

  Stage prepare(const Step& step) const;
  void prepare_pieces(Stage& stage) const;
  void prepare_exchange(Stage& stage) const;

  const Group& group_of(const Stage& stage) const;
  at::Tensor run_stage(const Stage& stage, const at::Tensor& local) const;
  at::Tensor all_gather(const Stage& stage, const at::Tensor& local) const;
  at::Tensor reduce_scatter(const Stage& stage, const at::Tensor& local) const;
  at::Tensor exchange(const Stage& stage, const at::Tensor& local) const;

  LayoutRef from_;
  LayoutRef to_;
  const DeviceMesh* from_mesh_;
  const DeviceMesh* to_mesh_;
  Shape local_shape_;
  std::vector<Stage> stages_;
  size_t reduction_steps_ = 0;
};

using MoveRef = std::shared_ptr<const Move>;

}  // namespace shardwright
