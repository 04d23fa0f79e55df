#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/shape.h"

// A distributed tensor reports the sizes and strides that it would have in one process. They depend
// on global facts alone, so `reshape` and `contiguous` take the same branch on every rank. Its
// shard keeps its dimensions in the same memory order, so a view that is valid globally is valid
// locally.

namespace shardwright {

// A tensor with sizes and strides but no data. PyTorch's own view operators work on it.
at::Tensor make_skeleton(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset = 0,
                         at::ScalarType type = at::kFloat);

// Strides without gaps for `sizes`, in the memory order of `model_strides`.
Shape strides_in_order_of(at::IntArrayRef sizes, at::IntArrayRef model_strides);

// The strides that `empty_like` would give.
Shape dense_strides_of(const at::TensorBase& tensor);

// `tensor` itself if it has these strides wherever they matter, and otherwise a copy that does.
at::Tensor with_strides(at::Tensor tensor, at::IntArrayRef strides);

}  // namespace shardwright
