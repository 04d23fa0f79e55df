#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "shardwright/core/layout/layout.h"

namespace shardwright {

// A box of a tensor, and where a file keeps it. A tensor that is stored as it is takes one box, and
// a stack of experts one for each expert. A transposed one has its strides swapped.
struct StoredBox {
  std::string path;
  // Of the box's first element, in bytes.
  int64_t offset = 0;
  at::ScalarType type = at::kFloat;
  Shape start;
  Shape size;
  // Within the file, in elements.
  Shape strides;
};

// Reads this rank's shard of `target`, or all of a plain one, from boxes that tile it, and converts
// it to the target's dtype. Returns the bytes read. The files are not mapped, so nothing else of
// them counts as this rank's memory.
int64_t read_own_slices(const at::Tensor& target, const std::vector<StoredBox>& boxes);

}  // namespace shardwright
