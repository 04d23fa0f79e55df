#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace shardwright {

// A row-major tensor as safetensors stores it: whole, or as equal pieces, such as its experts.
struct StoredTensor {
  // A file, and where in it the piece begins.
  using Piece = std::pair<std::string, int64_t>;

  std::vector<Piece> pieces;
  at::ScalarType type = at::kFloat;
};

// Reads this rank's shard of `target`, or all of a plain one, and converts it to the target's
// dtype. Returns the bytes read. The file is not mapped, so nothing else of it counts as this
// rank's memory.
int64_t read_own_slices(const at::Tensor& target, const StoredTensor& stored);

}  // namespace shardwright
