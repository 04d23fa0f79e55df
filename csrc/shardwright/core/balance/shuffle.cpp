#include "shardwright/core/balance/shuffle.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr uint64_t kFeistelRounds = 8;
// Narrower halves leave some orders of a few entries much likelier than others.
constexpr uint64_t kLeastHalfBits = 3;

// SplitMix64's step. The hash that caches use is free to change, and this is not.
uint64_t stir_for_shuffle(uint64_t word) {
  word += 0x9E3779B97F4A7C15ULL;
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EBULL;
  return word ^ (word >> 31U);
}

}  // namespace

// A Feistel network permutes the next power of four. It is applied until the result is in range.
int64_t shuffled_index(int64_t position, int64_t count, uint64_t seed, uint64_t pass) {
  if (position < 0 || position >= count) fail("there is no entry ", position, " among ", count);
  const auto bits = static_cast<uint64_t>(std::bit_width(static_cast<uint64_t>(count - 1)));
  const uint64_t half = std::max((bits + 1) / 2, kLeastHalfBits);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  const uint64_t key = stir_for_shuffle(stir_for_shuffle(seed) + pass);
  auto index = static_cast<uint64_t>(position);
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (uint64_t round = 0; round < kFeistelRounds; ++round) {
      const uint64_t noise = stir_for_shuffle(key ^ (right * kFeistelRounds + round));
      left = std::exchange(right, (left ^ noise) & mask);
    }
    index = left << half | right;
  } while (std::cmp_greater_equal(index, count));
  return static_cast<int64_t>(index);
}

}  // namespace shardwright
