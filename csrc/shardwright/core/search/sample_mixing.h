#pragma once

#include <optional>
#include <string>

#include "shardwright/core/search/graph.h"

namespace shardwright {

// The first operator through which one sample may affect another, as batch norm does. If there is
// none, data-parallel replicas can each run the model on their own samples. An operator without a
// rule counts as mixing. A final reduction to a scalar, the loss, does not.
std::optional<std::string> find_sample_mixing(const Graph& graph);

}  // namespace shardwright
