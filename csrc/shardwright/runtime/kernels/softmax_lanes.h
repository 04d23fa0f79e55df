#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/rules/loss_statistics.h"

// PyTorch's CPU softmax adds a row's terms one after another in each SIMD lane, so the lane that
// holds the peak rounds its small terms away. Over 49,152 classes the sum comes out 3e-5 short,
// which moves SmolLM2's gradients by 3e-3. To give what one process gives, each rank continues the
// lanes where the ranks before it leave them.
//
// Terms are exp(score - peak), as contiguous floats of shape (rows, local classes, 1).

namespace shardwright {

// The terms' sums by class index modulo kLaneCount, as (rows, kLaneCount, 1).
at::Tensor sum_by_lane(const at::Tensor& terms, int64_t first_class);

// What `terms * scale` adds to the lanes `carried`, rounded as PyTorch rounds it, as (rows, 1, 1).
at::Tensor continue_lanes(const at::Tensor& terms, int64_t first_class, const at::Tensor& scale,
                          const at::Tensor& carried);

}  // namespace shardwright
