#pragma once

#include <filesystem>
#include <map>

#include "shardwright/core/checkpoint/json.h"
#include "shardwright/core/checkpoint/regions.h"

// A checkpoint's manifest, which docs/checkpoint-format.md describes.

namespace shardwright {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kCheckpointFormat = "shardwright-checkpoint";
inline constexpr int kCheckpointVersion = 2;

// A region of a tensor, and the byte at which one of the manifest's files keeps it.
struct StoredPiece {
  size_t file = 0;
  int64_t offset = 0;
  Region region;
};

struct StoredTensor {
  std::string name;
  // As safetensors calls it.
  std::string dtype;
  Shape shape;
  // Version 1 lists every piece.
  std::vector<StoredPiece> pieces;
  // Version 2 says only which ranks wrote each shard, and their files list the pieces.
  LayoutRef layout;
  std::shared_ptr<const Mesh> mesh;
  // Of the ranks that hold one shard, `writer_count` wrote it, in a cycle from `first_writer`.
  int first_writer = 0;
  int writer_count = 1;
};

struct ShardFile {
  std::string name;
  int64_t bytes = 0;
  int64_t header_bytes = 0;
  // Version 1 has one for each block of the file. Version 2 has only that of the header, which
  // holds the others.
  std::vector<uint32_t> checksums;
};

struct Manifest {
  int version = kCheckpointVersion;
  int64_t block_bytes = 1U << 18U;
  int rank_count = 0;
  std::vector<ShardFile> files;
  std::vector<StoredTensor> tensors;
  Json state;
  Json about;
  // In version 1, the names of each rank's generator states, by device type.
  std::vector<std::map<std::string, std::string>> random_states;

  // Parsing fills these with positions in the lists above.
  std::map<std::string, size_t> tensor_by_name;
  std::map<int, size_t> file_by_rank;

  const StoredTensor& tensor(const std::string& name) const;
};

// `mark` has 16 hex digits, and is new for each save.
std::string shard_file_name(const std::string& mark, int rank);
bool is_shard_file_name(std::string_view name);

std::string manifest_to_text(const Manifest& manifest);
std::string read_manifest_text(const std::filesystem::path& folder);
// Checks all that can be checked without the other files. Errors name `path`.
Manifest parse_manifest(std::string_view text, const std::string& path);

// The ranks that wrote the shard at one position of the tensor's split parts.
std::vector<int> writers_of_shard(const StoredTensor& tensor, int position);

}  // namespace shardwright
