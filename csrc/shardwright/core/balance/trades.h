#pragma once

#include "shardwright/core/balance/balance.h"

namespace shardwright {

// Lets the slowest rank trade samples with faster ones, until it is down to `target`, no trade
// helps, or an effort in proportion to the samples is spent. Of the trades that reach the target it
// takes the one that moves the fewest bytes. `samples` are ordered by falling cost.
void trade_samples(const StepSamples& samples, int rank_count, double target,
                   std::vector<int>& ranks);

}  // namespace shardwright
