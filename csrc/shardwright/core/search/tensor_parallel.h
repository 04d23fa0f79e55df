#pragma once

#include <map>

#include "shardwright/core/search/graph.h"

namespace shardwright {

// Splits a model's parameters over `axis`, from its graph alone. Returns the layout of each
// parameter by its index in `graph.values`.
//
// Dimensions that the rules tie together form a class. A class can be split without moving data
// unless some operator needs it whole, and then costs only the reductions over it. Classes are
// taken in order of reduced activations per split parameter, at most one per operator. For a
// transformer this finds the MLP's width, the KV heads and the vocabulary.
std::map<int, LayoutRef> split_parameters(const Graph& graph, const AxisPart& axis);

}  // namespace shardwright
