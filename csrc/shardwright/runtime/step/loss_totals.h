#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/runtime/comm/group.h"

namespace shardwright {

// Weights the micro-batches and the replicas of a step, on the device and without reading it.
//
// The whole weight is known only after the last forward pass. Earlier backward passes divide by an
// estimate that all ranks share, and their gradients are corrected once.
class LossTotals {
 public:
  struct Options {
    // Undefined if the losses simply add up.
    at::Tensor estimated_weight;
    // Multiplies the gradients, but not the loss.
    double gradient_factor = 1;
    // False on a rank whose micro-batches another rank of the group counts.
    bool is_counted = true;
  };

  LossTotals(const Options& options, c10::Device device);

  // Counts a micro-batch's loss, whose `divisor` is undefined if it is the weight, as for a mean.
  // Returns the weight in the form that `gradient_of` takes.
  at::Tensor add(const at::Tensor& loss, const at::Tensor& weight, const at::Tensor& divisor);
  at::Tensor gradient_of(const at::Tensor& loss, const at::Tensor& weight) const;

  // Sums over the group, and returns the factor for the gradients so far. If any rank still has
  // micro-batches to count, that factor is one, and all must sum again.
  at::Tensor sum_over(const Group& group, bool is_complete);
  // Returns the whole batch's loss, as of the last sum. Without any weight it is NaN.
  at::Tensor loss() const;

 private:
  at::Tensor as_number(const at::Tensor& tensor) const;

  Options options_;
  at::TensorOptions numbers_;
  at::Tensor divisor_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> divisors_;
  std::vector<at::Tensor> losses_;
  at::Tensor weighted_loss_;
  at::Tensor weight_;
};

}  // namespace shardwright
