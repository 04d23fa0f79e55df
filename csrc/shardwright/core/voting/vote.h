#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwright {

// What one rank brings to an agreement. Ranks may give lists of different lengths. The missing
// entries count as zero.
struct Vote {
  // Joined by bitwise or.
  std::vector<uint8_t> flags;
  // They wrap around, so hashes may be summed.
  std::vector<int64_t> sums;
  std::vector<int64_t> maxima;
  // That of the lowest rank that gives one reaches all.
  std::string text;
  // Why this rank cannot go on. That of the lowest rank that gives one reaches all.
  std::optional<std::string> failure;
  // Those of all ranks reach all, in the order of the ranks. This alone grows with the job, so it
  // is for start-up and for error reports.
  std::vector<std::string> gathered;
  // The outcome says for each whether all ranks gave the same. One that gives none is not compared.
  std::vector<std::optional<int64_t>> compared;
};

// The joined votes of all ranks.
struct Outcome : Vote {
  // The sums over the ranks below this one.
  std::vector<int64_t> sums_before;
  // The rank whose failure this is, and how many gave one.
  int failed_rank = -1;
  int64_t failure_count = 0;
  // For each of `compared`, whether two ranks gave different values.
  std::vector<bool> differs;
};

}  // namespace shardwright
