#pragma once

#include <map>

#include "shardwright/core/checkpoint/regions.h"
#include "shardwright/runtime/checkpoint/files.h"

// Between a tensor's shard on this rank and the regions of a checkpoint. A plain tensor counts as
// replicated.

namespace shardwright {

// What this rank could store of a tensor. Pending reductions are carried out first, and with
// `joins_ragged` so is the gathering of a ragged split.
std::vector<Region> regions_to_store(const at::Tensor& tensor, int64_t most_bytes,
                                     bool joins_ragged);
// Their elements, as views where that is possible. Every rank of the mesh must call it.
std::vector<at::Tensor> data_to_store(const at::Tensor& tensor, int64_t most_bytes,
                                      bool joins_ragged);

// Whether this rank holds any of a region, and the copying of that from all of the region's data.
bool needs_region(const at::Tensor& target, const Region& region);
void fill_from_region(const at::Tensor& target, const Region& region, const at::Tensor& data);

// Reads what this rank holds of some tensors. Nothing is written until all of it has been checked.
class ShardReader {
 public:
  struct StoredRegion {
    // Into the reader's files.
    size_t file = 0;
    int64_t offset = 0;
    Region region;
  };

  explicit ShardReader(std::vector<CheckedFile> files) : files_(std::move(files)) {}

  // The regions tile the target, and have its dtype.
  void want(const at::Tensor& target, const std::vector<StoredRegion>& regions);
  void want_bytes(size_t file, Range bytes);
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

  std::vector<CheckedFile> files_;
  std::vector<std::pair<at::Tensor, std::vector<Stretch>>> targets_;
  // By file.
  std::map<size_t, std::vector<bool>> needs_block_;
};

}  // namespace shardwright
