#pragma once

#include <algorithm>
#include <cstdint>

// Tokens travel to their experts and back in rounds, so that one round's products hide the
// exchanges of the others. Only the first round's way there and the last one's way back stay bare.

namespace shardwright {

// `bytes` are those of all tokens' copies on all `owner_count` ranks. No round's mean message is
// smaller than `least_bytes`.
inline int expert_round_count(int64_t bytes, int64_t expert_count, int64_t owner_count,
                              int64_t least_bytes = 1U << 20U) {
  constexpr int64_t kMostRounds = 4;
  // An expert that is in several rounds has smaller products, and its gradients must be added up.
  const int64_t most = std::clamp<int64_t>(expert_count / owner_count, 2, kMostRounds);
  const int64_t message = bytes / (owner_count * owner_count);
  return static_cast<int>(
      std::clamp<int64_t>(message / std::max<int64_t>(least_bytes, 1), 1, most));
}

}  // namespace shardwright
