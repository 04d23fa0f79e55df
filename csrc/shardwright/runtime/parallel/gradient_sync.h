#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/step/lowering.h"
#include "shardwright/runtime/comm/device_mesh.h"

namespace shardwright {

// Bits that ranks join in an agreement.
using Flags = std::vector<uint8_t>;

// The units that one pass has needed, in order, and those that it has left gathered.
struct PassPath {
  std::vector<UnitList> visits;
  UnitList kept;
};

// Takes a model's gradients from autograd, sums them over ranks, and adds them to `.grad`. Whole
// parameters have a GradientReducer, and sharded ones a ShardingEngine.
//
// After a plain `backward()` the gradients are complete when it returns. In a step, the executor
// calls the methods below in their order, and carries the flags in its own two agreements.
class GradientSync {
 public:
  struct Step {
    // Whether each replica runs its own samples, so that all gradients are summed over them.
    bool replicas_run_apart = false;
    // The joined `opening_flags`.
    Flags flags;
    // The paths from which the program is to be lowered. Without them, ranks negotiate each gather.
    const StagePaths* paths = nullptr;
    // Called when a pass needs a unit that the program does not gather. Ranks negotiate afterwards.
    std::function<void()> leave_program;
  };

  // `data_parts` are those of the replicas and of cp.
  GradientSync(const DeviceMesh& mesh, Parts data_parts)
      : mesh_(mesh), data_parts_(std::move(data_parts)) {}
  virtual ~GradientSync() = default;
  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;

  const DeviceMesh& mesh() const { return mesh_; }
  const Parts& data_parts() const { return data_parts_; }

  // Returns the tensors other than its parameters that would get a gradient from this loss.
  virtual std::vector<at::Tensor> foreign_leaves(const at::Tensor& loss) const = 0;

  virtual Flags opening_flags() { return {}; }
  // Adds the paths and the units to `outline`, if it is going to follow the program.
  virtual void begin_step(const Step& step, StepOutline& outline) = 0;

  // Begin and end each pass, also one that is skipped.
  virtual void begin_pass(const Instruction& /*instruction*/) {}
  virtual PassPath end_pass() { return {}; }
  // Makes those gathers and reductions of a pass that this rank has not made yet.
  virtual void run_rest_of(const Instruction& /*instruction*/) {}
  // Leaves the program. From now on, ranks negotiate each gather.
  virtual void stop_following() {}
  // Comes before any other collective of the replicas: one that is ahead must serve the others.
  virtual void wait_for_replicas() {}

  // Multiplies the step's gradients so far by one number on the device, the same on all ranks.
  virtual void scale_gradients(const at::Tensor& factor) = 0;
  // Says that the next backward pass is the last, and that its gradients need no scaling.
  virtual void before_last_backward() = 0;

  // In a pipeline the last backward pass comes before the factor is known. The first returns
  // whether the replicas' sums may start in it all the same, and the second starts those that are
  // left.
  virtual bool sum_before_scaling() { return false; }
  virtual void start_remaining_sums() {}

  // Returns the parameters whose `.grad` this rank's passes are going to add to.
  virtual std::vector<at::Tensor> parameters_with_gradients() const = 0;
  // `has_stopped` says that this rank knows of a failure. It may be called twice.
  virtual Flags closing_flags(bool has_stopped) = 0;
  virtual void finish_step(const Flags& joined) = 0;
  // Drops the step's gradients. In a job that has ended, nothing can be waited for.
  virtual void abandon_step(bool is_job_alive) = 0;

 protected:
  const DeviceMesh& mesh_;
  Parts data_parts_;
};

}  // namespace shardwright
