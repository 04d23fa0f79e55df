#pragma once

#include "shardwright/core/checkpoint/manifest.h"
#include "shardwright/core/checkpoint/ranks.h"

// Decides who writes what. Regions follow from layouts, so ranks exchange a few numbers for each
// tensor, and never a list of regions.

namespace shardwright {

struct TensorToSave {
  std::string name;
  std::string dtype;
  // With nothing pending.
  LayoutRef layout;
  // Null for a plain tensor, which counts as replicated over the ranks that have it.
  const Mesh* mesh = nullptr;
  // Whether ranks may differ in it, as in batch norm's statistics. The first one's is stored.
  bool may_differ = false;
};

// One rank's part in saving one tensor.
struct TensorShare {
  // Its position in the manifest.
  size_t stored = 0;
  // The rank's whole shard, and which of these regions it writes.
  std::vector<HeldRegion> held;
  std::vector<bool> writes;
  // Which shard that is, and how many ranks must have the same values in it.
  int position = 0;
  int64_t replica_count = 1;
  // It is set on one of those ranks.
  bool is_reference = false;
};

struct SavePlan {
  // It describes the states of all ranks, but has no files yet.
  Manifest manifest;
  // One for each of this rank's tensors.
  std::vector<TensorShare> shares;
};

// Merges the ranks' states, and chooses one writer for each element. Replicas share out a shard in
// pieces of at most `piece_bytes`.
SavePlan plan_save(const CheckpointRanks& ranks, const Json& state, const Json& about,
                   const std::vector<TensorToSave>& tensors, int64_t piece_bytes);

// Fails on all ranks unless every element has a writer, and replicas are equal. `checksums` has
// that of each share's shard, where it has replicas.
void check_shares(const CheckpointRanks& ranks, const SavePlan& plan,
                  const std::vector<uint32_t>& checksums);

}  // namespace shardwright
