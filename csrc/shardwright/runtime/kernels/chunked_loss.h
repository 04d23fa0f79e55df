#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

// The mean cross-entropy of `linear(hidden, weight, bias)` against class indices, with the logits
// of only `chunk_rows` rows in memory at a time. Each chunk's gradients are worked out while its
// logits are there, so nothing is computed twice. Tensors may be plain or distributed.
//
// `hidden` is (rows, features) and `target` (rows). The sum is divided by `divisor` if that is
// defined, and else by the count of targets other than `ignored`.
at::Tensor chunked_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                 const std::optional<at::Tensor>& bias, const at::Tensor& target,
                                 int64_t ignored, const std::optional<at::Tensor>& divisor,
                                 int64_t chunk_rows);

}  // namespace shardwright
