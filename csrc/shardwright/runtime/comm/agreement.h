#pragma once

#include <optional>

#include "shardwright/runtime/comm/communicator.h"

// The one way in which ranks agree on the host. Votes are joined on the way up a tree, and the
// outcome comes back down it, so no rank handles more than a few votes however many ranks there
// are.

namespace shardwright {

// Ranks may give lists of different lengths. The missing entries count as zero.
struct Vote {
  // Joined by bitwise or.
  std::vector<uint8_t> flags;
  std::vector<int64_t> sums;
  std::vector<int64_t> maxima;
  // That of the lowest rank that gives one reaches all.
  std::string text;
  // Why this rank cannot go on. That of the lowest rank that gives one reaches all.
  std::optional<std::string> failure;
};

struct Outcome : Vote {
  // The sums over the ranks below this one.
  std::vector<int64_t> sums_before;
  // The rank whose failure this is, and how many gave one.
  int failed_rank = -1;
  int64_t failure_count = 0;
};

// All of `ranks` call it. A failure is returned and not raised. `use` names the call in reports.
Outcome agree(Communicator& job, const std::vector<int>& ranks, Vote vote, std::string_view use);

// How many agreements with other ranks this process has taken part in.
int64_t agreement_count();

}  // namespace shardwright
