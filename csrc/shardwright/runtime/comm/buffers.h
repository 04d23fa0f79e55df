#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/sharding/flat.h"

namespace shardwright {

// Like at::empty, for a tensor that is about to be written in full, as a collective's result is.
at::Tensor new_buffer(at::IntArrayRef shape, const at::TensorOptions& options);

inline int64_t flat_alignment_on(c10::Device device) { return flat_alignment(!device.is_cpu()); }

}  // namespace shardwright
