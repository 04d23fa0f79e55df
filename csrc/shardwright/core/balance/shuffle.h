#pragma once

#include <cstdint>

namespace shardwright {

// Entry `position` of a permutation of [0, count) that is never stored, so it takes no memory and
// can be entered anywhere. Saved positions rely on it: the result must never change.
int64_t shuffled_index(int64_t position, int64_t count, uint64_t seed, uint64_t pass);

}  // namespace shardwright
