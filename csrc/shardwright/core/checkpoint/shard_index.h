#pragma once

#include "shardwright/core/checkpoint/manifest.h"

// The header of a rank's file is its index: each key names a tensor and a region of it, and the
// metadata has the checksums of the blocks that follow.

namespace shardwright {

struct ShardIndex {
  std::vector<uint32_t> checksums;
  // By the tensor's name.
  std::map<std::string, std::vector<StoredPiece>> pieces;
  // The bytes of the rank's generator states, by device type.
  std::map<std::string, Range> random_state;
};

// "model/weight[0:2+4:6,0:4]"
std::string piece_key(const std::string& name, const Region& region);
// "random_states/3/cpu"
std::string random_state_key(int rank, const std::string& device_type);

// Reads the header of one of the manifest's files, and fails unless both fit each other.
ShardIndex parse_shard_index(std::string_view header, const Manifest& manifest, size_t file);

}  // namespace shardwright
