#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardwright {

// How many ways the work is split by each kind of parallelism.
struct Degrees {
  int dp = 1;
  int tp = 1;
  int fsdp = 1;
  int pp = 1;

  bool operator==(const Degrees&) const = default;
};

// All that "dp=2,tp=2" or "auto,tp=2" allows for a job of `rank_count` ranks; at least one. Degrees
// that "auto" leaves open stay within 64 for tp and 256 for pp, if they can.
std::vector<Degrees> degrees_matching(const std::string& text, int rank_count);

// The first of those: the ranks that are left go to the first of dp, tp, fsdp and pp that is open.
Degrees parse_degrees(const std::string& text, int rank_count);

std::vector<int64_t> divisors_of(int64_t number);

std::string to_string(const Degrees& degrees);

}  // namespace shardwright
