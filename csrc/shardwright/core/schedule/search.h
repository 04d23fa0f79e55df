#pragma once

#include "shardwright/core/schedule/simulate.h"

namespace shardwright {

// Which of a Timeline's two times a search shortens.
enum class Goal : uint8_t { kMakespan, kLongestSpan };

// The best schedule that it finds with one stage on each rank, in which no rank's activations pass
// its limit. Fails if a limit is too small for one micro-batch.
Schedule search_schedule(const StageCosts& costs, int micro_batch_count,
                         const std::vector<double>& activation_limits, Goal goal);

}  // namespace shardwright
