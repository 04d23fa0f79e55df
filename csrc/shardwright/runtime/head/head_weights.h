#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace shardwright {

// A head's weights as they were when it was called, which logits that are computed later need.
//
// Within a step no optimizer runs, so they are only borrowed. They are copied if logits are still
// waiting when the step ends, or when a sharded unit gives their memory up.
struct HeadWeights {
  // `weight` is (classes, features), and `bias` may be undefined. With `are_copies`, nobody else
  // writes to them.
  static std::shared_ptr<const HeadWeights> of(const at::Tensor& weight, const at::Tensor& bias,
                                               bool are_copies);
  // Copies those that lie in the memory of `buffer`, or all.
  static void stop_borrowing(const at::Tensor& buffer = {});

  at::Tensor weight;
  at::Tensor bias;
};

}  // namespace shardwright
