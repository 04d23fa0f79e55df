#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/checkpoint/shard_index.h"

namespace shardwright {

// A checkpoint of either version that is open for reading. It reads a file's index only when it
// first needs something of that file.
class OpenCheckpoint {
 public:
  // `text` is the manifest's. Checks the sizes and headers of every `share_count`th file from
  // `share`, so that all ranks together notice a damaged file that none of them needs.
  OpenCheckpoint(std::filesystem::path folder, std::string_view text, int share, int share_count);

  const std::filesystem::path& folder() const { return folder_; }
  std::string manifest_path() const { return folder_ / kManifestName; }
  const Manifest& manifest() const { return manifest_; }
  size_t opened_index_count() const { return indexes_.size(); }

  // Finds the pieces that meet the shard of `layout` at `coordinate`, and fails unless they cover
  // it.
  std::vector<StoredPiece> pieces_for(const StoredTensor& tensor, const LayoutRef& layout,
                                      const Coordinate& coordinate);
  std::vector<StoredPiece> all_pieces(const StoredTensor& tensor);

  // Fails unless the blocks that hold these bytes of a file are as they were written. Returns how
  // many bytes it has read.
  int64_t verify_bytes(size_t file, std::vector<Range> spans);
  // Checks every byte, and that every tensor is whole.
  int64_t verify_all();

  // Reads the generator states of the rank that stands for `rank`, by device type.
  std::map<std::string, at::Tensor> random_state(int rank);

 private:
  const ShardIndex& index_of(size_t file);
  const std::vector<int>& positions_meeting(const StoredTensor& tensor, const LayoutRef& layout,
                                            const Coordinate& coordinate);

  std::filesystem::path folder_;
  Manifest manifest_;
  std::map<size_t, ShardIndex> indexes_;
  // A model's blocks have the same layouts, so the search over a mesh is done once for all.
  std::map<std::tuple<LayoutRef, LayoutRef, Coordinate>, std::vector<int>> positions_;
};

}  // namespace shardwright
