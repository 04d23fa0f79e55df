#pragma once

#include <cstdint>

namespace shardwright {

// The tags that messages of one kind have to themselves. A collective's is a hash of its call.
inline constexpr int kUnansweredTag = INT32_MAX;
inline constexpr int kJoiningTag = INT32_MAX - 1;
// Texts have one tag, so that ranks meet whichever call they are in.
inline constexpr int kTextTag = INT32_MAX - 2;

// An agreement's tag lies above those of a pipeline's messages, and below the ones here.
constexpr int agreement_tag(uint64_t key) { return static_cast<int>((1U << 30U) + (key >> 35U)); }

}  // namespace shardwright
