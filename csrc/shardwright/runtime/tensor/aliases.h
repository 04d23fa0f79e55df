#pragma once

#include "shardwright/runtime/tensor/impl.h"

// Running code on plain tensors where nothing is split, and dispatch would only cost time. An alias
// has its original's memory and its original's edge in the autograd graph, so it adds no node.

namespace shardwright {

// For each tensor a plain alias, or itself if it is plain. Gives nothing unless all are whole on
// this rank of `mesh`, and ready to be computed with.
std::optional<std::vector<at::Tensor>> plain_aliases(const std::vector<at::Tensor>& tensors,
                                                     const DeviceMesh& mesh);

// Gives the original the history of whatever has been written to its alias.
void take_over_writes(const at::Tensor& original, const at::Tensor& alias);

at::Tensor replicated_alias(const at::Tensor& plain, const DeviceMesh& mesh);

}  // namespace shardwright
