#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwright/core/layout/axis_part.h"

namespace shardwright {

// How many ways the work is split by each kind of parallelism.
//
// A model's mesh has two axes. The first counts through dp, fsdp and cp, major first, and the
// second is tp. Experts have no ranks of their own, but are dealt out along the first.
struct Degrees {
  int dp = 1;
  int tp = 1;
  int fsdp = 1;
  int pp = 1;
  int cp = 1;
  int ep = 1;

  int replica_count() const { return dp * fsdp; }
  // Sharded parameters are cut over this many neighbours on the first axis.
  int shard_count() const { return fsdp * cp; }
  // Of the first axis. They are taken from cp first, then from fsdp, then from dp.
  Parts expert_parts() const;

  auto operator<=>(const Degrees&) const = default;
};

// How far "auto" may go with the degrees that only some models can use.
struct OpenDegrees {
  int most_cp = 1;
  int most_ep = 1;
};

// All that "dp=2,tp=2" or "auto,tp=2" allows for a job of `rank_count` ranks; at least one. Degrees
// that "auto" leaves open stay within 64 for tp and 256 for pp, if they can. In the first, the
// ranks that are left go to the first of dp, tp, fsdp and pp that is open.
std::vector<Degrees> degrees_matching(const std::string& text, int rank_count,
                                      const OpenDegrees& open = {});

std::vector<int64_t> divisors_of(int64_t number);

std::string to_string(const Degrees& degrees);

}  // namespace shardwright
