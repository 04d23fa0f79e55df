#pragma once

#include <ATen/core/Tensor.h>

// The two passes over a tile of scores. Peaks and factors are columns, of the type to compute in.
// On a CPU each is one loop, where PyTorch would take several passes.

namespace shardwright {

// Returns each row's largest score, or its entry of `least` if that is larger.
at::Tensor row_peaks(const at::Tensor& scores, const at::Tensor& least);
// Returns factor * exp(scores - peak). The factor may be undefined.
at::Tensor exponentials(const at::Tensor& scores, const at::Tensor& peak, const at::Tensor& factor);

}  // namespace shardwright
