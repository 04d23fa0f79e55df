#pragma once

#include <functional>

#include "shardwright/core/voting/vote.h"

namespace shardwright {

// What one rank does in an agreement. Bytes and messages count both directions.
struct AgreementLoad {
  int64_t bytes = 0;
  int64_t messages = 0;
  double cpu_seconds = 0;
};

// Runs an agreement in one thread, with the tree and the messages of a real one, for tests and
// benchmarks. Rank r gives `votes[r]`. Outcomes are handed to `see` and dropped, since thousands of
// them may not fit in memory.
std::vector<AgreementLoad> simulate_agreement(
    std::vector<Vote> votes, int ranks_per_host,
    const std::function<void(int rank, Outcome outcome)>& see);

}  // namespace shardwright
