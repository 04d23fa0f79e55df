#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/shape.h"

namespace shardwright {

// Multiplies `counts[i]` rows by `matrices[i]`, in order, and adds `biases[i]` if they are defined.
// It is differentiable, and a matrix without rows gets a gradient of zeros.
at::Tensor grouped_product(const at::Tensor& rows, const at::Tensor& matrices,
                           const at::Tensor& biases, const Shape& counts);

}  // namespace shardwright
