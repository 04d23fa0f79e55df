#pragma once

#include "shardwright/runtime/checkpoint/open_checkpoint.h"

// Fills a tensor's shard on this rank from the regions of a checkpoint. A plain tensor counts as
// replicated.

namespace shardwright {

// Fails unless the tensor at `path` of a state can take one that `manifest` lists with this dtype
// and shape.
void expect_fillable(const at::Tensor& target, const std::string& path, at::ScalarType dtype,
                     const Shape& shape, const std::string& manifest);

// Whether this rank holds any of a region.
bool needs_region(const at::Tensor& target, const Region& region);
// Copies this rank's part of a region from all of the region's data.
void fill_from_region(const at::Tensor& target, const Region& region, const at::Tensor& data);

// Reads what this rank holds of some tensors. Nothing is written until all of it has been checked.
class ShardReader {
 public:
  explicit ShardReader(OpenCheckpoint& checkpoint) : checkpoint_(checkpoint) {}

  // The target has the dtype and the shape of the stored tensor `name`.
  void want(const std::string& name, const at::Tensor& target);
  // Returns how many bytes it has read.
  int64_t verify() const;
  void read() const;

 private:
  // The part of a stored region between the first and the last element that is needed.
  struct Stretch {
    size_t file = 0;
    Range bytes;
    std::vector<Overlap> overlaps;
  };

  OpenCheckpoint& checkpoint_;
  std::vector<std::pair<at::Tensor, std::vector<Stretch>>> targets_;
};

}  // namespace shardwright
