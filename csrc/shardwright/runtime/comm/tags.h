#pragma once

#include <cstdint>

namespace shardwright {

// The tags that messages of one kind have to themselves. A collective's is a hash of its call.
inline constexpr int kMeetingTag = INT32_MAX;
inline constexpr int kUnansweredTag = INT32_MAX - 1;
inline constexpr int kLetterTag = INT32_MAX - 2;
inline constexpr int kJoiningTag = INT32_MAX - 3;
// Texts have one tag, so that ranks meet whichever call they are in.
inline constexpr int kTextTag = INT32_MAX - 4;

}  // namespace shardwright
