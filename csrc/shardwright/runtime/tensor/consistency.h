#pragma once

#include "shardwright/runtime/tensor/impl.h"

// What SHARDWRIGHT_CHECK=1 adds for tensors. Callers test `is_checking()` first.

namespace shardwright {

// A hash of a plain tensor's dtype, shape and elements.
uint64_t fingerprint(const at::Tensor& plain);

// "a plain Float tensor of shape [2, 3] that sums to 21"
std::string describe_plain(const at::Tensor& plain);

// Fails on every rank unless `plain` is the same along `parts`, as far as those run one program.
void expect_replicated(const at::Tensor& plain, const DeviceMesh& mesh, const Parts& parts,
                       const std::string& use);

// Gives a tensor that the program has just made its origin: the n-th of this shape on this mesh.
void number_new_tensor(const at::Tensor& tensor);

}  // namespace shardwright
