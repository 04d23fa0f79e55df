#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

// Like at::empty, for a tensor that is about to be written in full, as a collective's result is.
at::Tensor new_buffer(at::IntArrayRef shape, const at::TensorOptions& options);

// In elements, for the tensors within a flat buffer. Tensor cores need operands that start at a
// multiple of 16 bytes.
inline int64_t flat_alignment_on(c10::Device device) { return device.is_cpu() ? 1 : 16; }

}  // namespace shardwright
