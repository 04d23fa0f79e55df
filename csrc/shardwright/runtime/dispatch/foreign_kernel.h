#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardwright/core/rules/signature.h"
#include "shardwright/runtime/tensor/impl.h"

// Kernels that PyTorch's dispatcher does not know, and that take only plain tensors.

namespace shardwright {

// The first `splittable_count` factors may be split. No result is ever pending.
Signature foreign_signature(const Shape& extents, size_t splittable_count,
                            const std::vector<FactorDims>& operands,
                            const std::vector<FactorDims>& results);

// A call with these operands and no other arguments.
Call call_on(const std::vector<at::Tensor>& operands);

// From this rank's shards to its shards of the results, whose shapes it is told.
using ForeignKernel = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&,
                                                            const std::vector<Shape>&)>;

// Splits the operands as `signature` allows, and runs `kernel` on the shards, differentiably.
// Operands are plain or on `mesh`, and all results have the same splittable factors.
std::vector<at::Tensor> run_foreign_kernel(const std::string& name, const Signature& signature,
                                           const std::vector<at::Tensor>& operands,
                                           const DeviceMesh& mesh, const ForeignKernel& kernel);

}  // namespace shardwright
