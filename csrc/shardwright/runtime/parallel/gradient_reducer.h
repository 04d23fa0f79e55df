#pragma once

#include <torch/csrc/autograd/variable.h>

#include "shardwright/core/sharding/fusion.h"
#include "shardwright/runtime/parallel/buckets.h"

namespace shardwright {

// Takes a model's gradients as autograd produces them, sums them over ranks in buckets, and adds
// them to `.grad`. A gradient stays apart from `.grad` until it is complete, so nothing that is
// already there is ever reduced twice.
//
// After a plain `backward()` the gradients are complete when it returns. A step of several
// micro-batches runs from `begin_step` to `finish_step`, and reduces once.
class GradientReducer : public std::enable_shared_from_this<GradientReducer> {
 public:
  struct Options {
    int64_t bucket_bytes = 0;
    Fusion replica_fusion;
    Fusion model_fusion;
    // Whether half-precision gradients are summed in fp32.
    bool sums_in_fp32 = true;
    // Gradients stay local for this many backward passes or steps.
    int64_t accumulation_steps = 1;
    // Whether parameters are plain and each replica runs its own samples, even outside a step.
    bool has_own_batches = false;
    // What the replicas' sum is then divided by.
    double divisor = 1;
  };

  // `data_parts` are those of the replicas and of cp.
  GradientReducer(const DeviceMesh& mesh, const Parts& data_parts, Options options);

  // Call before every forward pass: parameters may have been replaced, frozen or converted.
  void watch(const std::vector<at::Tensor>& parameters);

  // The tensors other than the watched parameters that would get a gradient from this loss.
  std::vector<at::Tensor> foreign_leaves(const at::Tensor& loss) const;

  // With `per_replica`, each replica runs its own samples, and all gradients are summed over them.
  void begin_step(bool per_replica);
  // Multiplies what has been gathered so far. The next backward pass starts the reductions.
  void before_last_backward(double scale);
  void finish_step();
  // Drops the step's gradients.
  void abandon_step();

  // Returns what autograd should add to `.grad` itself, which may be nothing.
  at::Tensor receive(size_t index, const at::Tensor& gradient);

 private:
  using Accumulator = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));
  struct Parameter {
    at::Tensor tensor;
    // Autograd holds the node only weakly, and our hook lives in it.
    Accumulator accumulator;
    std::shared_ptr<bool> is_watched;
    at::Tensor held;
    // What earlier steps have added up, while this one's is still to be scaled.
    at::Tensor set_aside;
    int replica_bucket = -1;
    int model_bucket = -1;
  };
  enum class Phase : uint8_t { kOutsideStep, kGathering, kReducing };

  bool is_current(const std::vector<at::Tensor>& parameters) const;
  at::Tensor in_parameter_layout(size_t index, const at::Tensor& gradient) const;
  void hold(size_t index, const at::Tensor& gradient);
  // Returns the gradient if it needs no reduction.
  at::Tensor route(size_t index, const at::Tensor& gradient);
  void assign_to_buckets();
  void set_per_replica(bool per_replica);
  bool is_last_pass() const { return (passes_ + 1) % options_.accumulation_steps == 0; }
  void finish_pass();

  const DeviceMesh& mesh_;
  Parts data_parts_;
  Parts replica_parts_;
  Options options_;
  std::vector<Parameter> parameters_;
  std::mutex mutex_;
  Phase phase_ = Phase::kOutsideStep;
  bool per_replica_ = false;
  bool finish_is_queued_ = false;
  int64_t passes_ = 0;
  ArrivalBuckets pending_buckets_;
  std::optional<FixedBuckets> replica_buckets_;
};

}  // namespace shardwright
