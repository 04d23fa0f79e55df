#pragma once

#include <optional>
#include <string>

#include "shardwright/core/graph/graph.h"

namespace shardwright {

// The first operator through which one sample may affect another, as batch norm does. If there is
// none, data-parallel replicas can each run the model on their own samples. An operator without a
// rule counts as mixing. The loss, a sum over samples and linear operators after it, does not.
std::optional<std::string> find_sample_mixing(const Graph& graph);

}  // namespace shardwright
