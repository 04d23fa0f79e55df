#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/layout/layout.h"

// Reductions on one rank. Backends disagree on all but the sum, and Gloo's maximum drops NaN.
// An average is summed here, and divided by `finish_reduction`.

namespace shardwright {

// Reduces the first dimension, in the stack's own dtype.
at::Tensor combine_stack(const at::Tensor& stack, ReduceOp reduce);
void combine_into(at::Tensor& total, const at::Tensor& share, ReduceOp reduce);
at::Tensor finish_reduction(at::Tensor total, ReduceOp reduce, int64_t share_count);

}  // namespace shardwright
