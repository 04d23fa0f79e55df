#pragma once

#include "shardwright/core/graph/graph.h"

namespace shardwright {

// Blocks that run the same operators on the same shapes are planned and priced once. Each node and
// value names its counterpart in the first such block, or itself.
struct Folding {
  std::vector<int> nodes;
  std::vector<int> values;
};

Folding fold_blocks(const Graph& graph, const ModuleCalls& calls);

}  // namespace shardwright
