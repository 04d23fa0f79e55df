#pragma once

#include "shardwright/core/search/choices.h"

// Dynamic programming (Jia et al., 2018; Cai et al., 2022). Nodes are eliminated one by one, each
// into a table over its neighbours. That covers chains, parallel edges, leaves, triangles and
// stars.
//
// Both are exact, unless a table would pass 200,000 entries or a frontier 256 points. A node is
// then fixed to its greedy choice, or the frontier is thinned. If the frontiers take more than a
// million sums, the best corner of their convex hull stands.

namespace shardwright {

// The least time, with memory at so many seconds a byte.
Picks cheapest_picks(const Choices& choices, double byte_price);

// The least time within the limit. If nothing is within it, the least memory.
Picks fastest_picks_within(const Choices& choices, double byte_limit);

}  // namespace shardwright
