#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

// Autograd checks no layout, so a gradient arrives however the last operator left it. This makes
// sure that a distributed leaf gets its gradient in its own layout, and a plain tensor a plain one.
// It is cheap to call again, and does nothing for a tensor that needs no gradient.
void watch_gradient(const at::Tensor& tensor);

}  // namespace shardwright
