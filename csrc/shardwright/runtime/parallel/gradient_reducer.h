#pragma once

#include <torch/csrc/autograd/variable.h>

#include "shardwright/core/sharding/fusion.h"
#include "shardwright/runtime/parallel/buckets.h"
#include "shardwright/runtime/parallel/gradient_sync.h"

namespace shardwright {

// Takes a model's gradients as autograd produces them, sums them over ranks in buckets, and adds
// them to `.grad`. A gradient stays apart from `.grad` until it is complete, so nothing that is
// already there is ever reduced twice.
class GradientReducer final : public GradientSync,
                              public std::enable_shared_from_this<GradientReducer> {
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

  GradientReducer(const DeviceMesh& mesh, const Parts& data_parts, Options options);

  // Hooks the parameters. Call it before every forward pass: they may have been replaced, frozen or
  // converted.
  void watch(const std::vector<at::Tensor>& parameters);

  // While it is set, plain backward passes keep their gradients for the next one that reduces.
  void hold_back(bool holds) { holds_back_ = holds; }

  std::vector<at::Tensor> foreign_leaves(const at::Tensor& loss) const override;
  void begin_step(const Step& step, StepOutline& outline) override;
  void scale_gradients(const at::Tensor& factor) override;
  void before_last_backward() override;
  bool sum_before_scaling() override;
  void start_remaining_sums() override;
  std::vector<at::Tensor> parameters_with_gradients() const override;
  Flags closing_flags(bool has_stopped) override;
  void finish_step(const Flags& joined) override;
  void abandon_step(bool is_job_alive) override;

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
  void hold(size_t index, const at::Tensor& gradient, bool may_keep);
  // Returns the gradient if it needs no reduction.
  at::Tensor route(size_t index, const at::Tensor& gradient);
  void assign_to_buckets();
  void set_per_replica(bool per_replica);
  bool is_last_pass() const {
    return !(holds_back_ && phase_ == Phase::kOutsideStep) &&
           (passes_ + 1) % options_.accumulation_steps == 0;
  }
  // Sends what is held on its way, and waits for the sums within a replica.
  void flush();
  Flags usage_flags() const;
  void deliver(const Flags& joined, double divisor);
  void finish_plain_backward();

  Parts replica_parts_;
  Options options_;
  std::vector<Parameter> parameters_;
  std::mutex mutex_;
  Phase phase_ = Phase::kOutsideStep;
  bool per_replica_ = false;
  bool finish_is_queued_ = false;
  bool holds_back_ = false;
  // Whether the sums have started before `scale_gradients`, and the factor that they are then owed.
  bool scales_sums_ = false;
  at::Tensor late_factor_;
  int64_t passes_ = 0;
  // Gradients that need no further sum.
  Summed ready_;
  ArrivalBuckets pending_buckets_;
  std::optional<FixedBuckets> replica_buckets_;
};

}  // namespace shardwright
