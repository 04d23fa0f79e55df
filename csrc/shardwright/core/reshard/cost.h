#pragma once

#include "shardwright/core/cost/network.h"
#include "shardwright/core/reshard/step.h"

namespace shardwright {

// Up to this many ranks, each one's messages are priced. Beyond, the likely busiest stand for all.
constexpr int kMostRanksPricedExactly = 32;

// Fills in the cost. An exchange also gets the name that its traffic deserves.
Step priced(Step step, const Network& network);

// Whether every rank holds the same number of elements.
bool is_even(const Layout& layout);

}  // namespace shardwright
