#pragma once

#include <torch/csrc/autograd/variable.h>

// What the engines that reduce gradients do in autograd's place.

namespace shardwright {

// Adds this rank's shard of a finished gradient to `.grad`, and runs the user's hook for that.
// `runs_tensor_hooks` is for a parameter that autograd has not seen, and so has not run those of.
void add_to_grad(const at::Tensor& parameter, const at::Tensor& shard,
                 bool runs_tensor_hooks = false);

// Multiplies gradients by one number that lies on a device. It reads that number only for gradients
// on the host, and only once.
class GradientFactor {
 public:
  explicit GradientFactor(at::Tensor factor) : factor_(std::move(factor)) {}

  void apply_to(const at::Tensor& gradient);

 private:
  at::Tensor factor_;
  std::optional<double> on_host_;
};

// Takes the `.grad` of each pair's plain leaf, scales it, and gives it, as autograd would, to the
// replicated parameter whose memory the leaf shares.
void pass_gradients_on(const std::vector<std::pair<at::Tensor, at::Tensor>>& parameters_and_leaves,
                       const std::optional<at::Tensor>& factor);

// Returns the leaves that would get a gradient from this loss, other than those with the given
// accumulators.
std::vector<at::Tensor> leaves_besides(
    const std::vector<const torch::autograd::Node*>& accumulators, const at::Tensor& loss);

}  // namespace shardwright
