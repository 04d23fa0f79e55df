#pragma once

#include <vector>

#include "shardwright/core/shape.h"

namespace shardwright {

// The samples of one step.
struct StepSamples {
  std::vector<double> costs;
  // The rank that holds each now, and what moving it would send. Both are empty if moves are free.
  std::vector<int> homes;
  Shape bytes;
};

struct BalanceOptions {
  // The slowest rank may take longer by this fraction, if fewer bytes then move.
  double tolerance = 0;
  // Nothing moves unless the slowest rank gains at least this fraction of its time.
  double min_gain = 0;
};

// The rank of each sample. It minimises the slowest rank's cost, and then the bytes that move.
// With default options no rank gets more than longest-first greedy gives its slowest. The result
// depends on the arguments alone, and takes O(n log n).
std::vector<int> balance_samples(const StepSamples& samples, int rank_count,
                                 const BalanceOptions& options = {});

std::vector<double> loads_of_ranks(std::span<const double> costs, std::span<const int> ranks,
                                   int rank_count);

}  // namespace shardwright
