#pragma once

#include "shardwright/runtime/tensor/impl.h"

// The seed of PyTorch's CPU generator says how draws get their keys. Recomputation restores that
// seed, and so draws as the forward pass did, while code that seeds the generator itself gets
// PyTorch's own numbers on plain tensors.

namespace shardwright {

enum class Seeding : uint8_t {
  kUsers,
  // By the running micro-batch, so that a row has the same numbers in any.
  kMicroBatch,
  // By the generator alone, which all ranks have seeded alike.
  kWhole,
};

uint64_t marked_seed(uint64_t seed, Seeding seeding);
Seeding current_seeding();

// From now on plain tensors draw as replicated ones on `own_mesh` do, wherever the seed is marked.
// Only random operators are caught, so that no other pays. The mesh has this rank alone.
void key_plain_draws(const DeviceMesh& own_mesh);

// Whether this thread is carrying out a draw on plain tensors.
bool is_drawing_plain();

}  // namespace shardwright
