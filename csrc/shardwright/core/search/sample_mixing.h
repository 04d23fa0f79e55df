#pragma once

#include <optional>
#include <string>

#include "shardwright/core/graph/graph.h"

namespace shardwright {

// The first operator through which one sample may affect another, as batch norm does. If there is
// none, data-parallel replicas can each run the model on their own samples. An operator without a
// rule counts as mixing. The loss, a sum over samples and linear operators after it, does not.
std::optional<std::string> find_sample_mixing(const Graph& graph);

// Where a value counts samples: its dimension `dim` is `outer` x samples x the rest.
struct SampleDim {
  int dim = 0;
  int64_t outer = 1;
};

// For each of `values`, or nothing for one that has no samples or is -1.
std::vector<std::optional<SampleDim>> find_sample_dims(const Graph& graph,
                                                       const std::vector<int>& values);

}  // namespace shardwright
