#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

// Like at::empty, for a tensor that is about to be written in full, as a collective's result is.
at::Tensor new_buffer(at::IntArrayRef shape, const at::TensorOptions& options);

}  // namespace shardwright
