#pragma once

#include <ATen/core/Tensor.h>

namespace shardwright {

// Returns an alias of a plain tensor whose `.data` counts its writes on `writes`, as does that of
// each detached copy. PyTorch gives `.data` a counter that nobody else holds, so its writes go
// unseen.
at::Tensor watched_alias(const at::Tensor& tensor, const c10::VariableVersion& writes);

}  // namespace shardwright
