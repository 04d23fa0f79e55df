#pragma once

#include "shardwright/core/graph/graph.h"

// Prices a scan from two short runs of it, so that no capture has to unroll its loop over tokens.

namespace shardwright {

// Sums up all the operators of a graph, in both passes.
InnerWork work_within(const Graph& graph, const std::vector<int>& results);

// Goes on from `first` through `second` in a straight line, for `steps` times their distance.
InnerWork extrapolated(const InnerWork& first, const InnerWork& second, double steps);

}  // namespace shardwright
