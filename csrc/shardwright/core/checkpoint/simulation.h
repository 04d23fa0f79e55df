#pragma once

#include "shardwright/core/checkpoint/ranks.h"

namespace shardwright {

// Given the `use` of an agreement and the first rank's sums and gathered entries, returns those of
// all other ranks together.
using SumsAndEntries = std::pair<std::vector<int64_t>, std::vector<std::string>>;
using OtherRanks = std::function<SumsAndEntries(const std::string& use, const SumsAndEntries&)>;

// Makes the first rank, which is the busiest, of a job that does not exist. It handles the messages
// that it would exchange with its children in the tree, and tells `count_bytes` their sizes.
CheckpointRanks simulated_first_rank(int rank_count, int ranks_per_host, OtherRanks others,
                                     std::function<void(size_t)> count_bytes);

}  // namespace shardwright
