#pragma once

#include <cstdint>

// The sizes of what ranks exchange for each row of a loss whose classes are split. The kernel and
// the planner both read them.

namespace shardwright {

// The peak, the sum of exponentials, the weight and the weighted score.
constexpr int64_t kLossStatisticCount = 4;

// On a CPU, ranks also pass on the sums of the SIMD lanes. This is a multiple of every CPU's count.
constexpr int64_t kLaneCount = 16;
// With fewer classes, what PyTorch's lanes lose is not worth a second collective.
constexpr int64_t kFewestClassesForLanes = 1024;

}  // namespace shardwright
