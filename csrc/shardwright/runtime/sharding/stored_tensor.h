#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace shardwright {

// A whole row-major tensor somewhere in a file, as safetensors stores it.
struct StoredTensor {
  std::string path;
  int64_t offset = 0;
  at::ScalarType type = at::kFloat;
};

// Reads this rank's shard of `target`, or all of a plain one, and converts it to the target's
// dtype. Returns the bytes read. The file is not mapped, so nothing else of it counts as this
// rank's memory.
int64_t read_own_slices(const at::Tensor& target, const StoredTensor& stored);

}  // namespace shardwright
