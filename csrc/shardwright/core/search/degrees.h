#pragma once

#include <string>

namespace shardwright {

// How many ways the work is split by each kind of parallelism.
struct Degrees {
  int dp = 1;
  int tp = 1;
  int fsdp = 1;
  int pp = 1;

  bool operator==(const Degrees&) const = default;
};

// Reads "dp=2,tp=2" or "auto,tp=2" for a job of `rank_count` ranks. "auto" gives the ranks that are
// left to the first of dp, tp, fsdp and pp that is not fixed.
Degrees parse_degrees(const std::string& text, int rank_count);

std::string to_string(const Degrees& degrees);

}  // namespace shardwright
