#pragma once

#include <string_view>

#include "shardwright/core/voting/vote.h"

namespace shardwright {

// A receiver must know a size in advance, so every message is padded to at least this. Only what
// is longer takes a second transfer.
inline constexpr size_t kMessageHeadBytes = 512;

// Reads the size of a whole message from its head.
size_t message_size(std::string_view head);

// Joins one rank's vote with those of its subtree, and makes the messages that it passes on. The
// calls come in the order below, and the root leaves out the two that concern a parent.
class Tally {
 public:
  // `key` identifies the agreement. A message of another is refused.
  Tally(int rank, uint64_t key, Vote vote);

  // Children are added in the order of their ranks.
  void add_child(std::string_view message);
  std::string message_to_parent() const;
  void hear_from_parent(std::string_view message);
  std::string message_to_child(size_t index) const;
  Outcome take_outcome();

 private:
  uint64_t key_;
  Outcome joined_;
  // For each child, the sums over the ranks of this subtree that are below it.
  std::vector<std::vector<int64_t>> sums_before_children_;
};

}  // namespace shardwright
