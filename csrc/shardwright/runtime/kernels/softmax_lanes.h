#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/rules/loss_statistics.h"

// PyTorch's CPU softmax adds a row's terms one after another in each SIMD lane, so the lane that
// holds the peak rounds its small terms away. Over 49,152 classes the sum comes out 3e-5 short,
// which moves SmolLM2's gradients by 3e-3. To give what one process gives, each rank continues the
// lanes where the ranks before it leave them.

namespace shardwright {

// The lanes of PyTorch's kernel on this processor, or zero if it does not lose the terms.
int64_t cpu_lane_count();

// Adds each row's terms to its first `lane_count` lanes, by their class. Both are contiguous
// floats: the terms of shape (rows, local classes), and the lanes of shape (rows, kLaneCount, 1).
void add_to_lanes(const at::Tensor& lanes, const at::Tensor& terms, int64_t first_class,
                  int64_t lane_count);

}  // namespace shardwright
