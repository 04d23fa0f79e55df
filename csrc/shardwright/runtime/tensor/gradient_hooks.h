#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>

namespace shardwright {

// Autograd checks no layout, so a gradient arrives however the last operator left it. This makes
// sure that a distributed leaf gets its gradient in its own layout, and a plain tensor a plain one.
// It is cheap to call again, and does nothing for a tensor that needs no gradient.
void watch_gradient(const at::Tensor& tensor);

// Whether nothing but the caller's reference leads to a gradient's memory, so that it can be kept.
bool is_only_holder(const at::Tensor& gradient);

// A hook that only notes where the backward pass is, and reads no gradient.
struct WatchingHook : torch::autograd::FunctionPreHook {};

}  // namespace shardwright
