#pragma once

#include "shardwright/core/graph/graph.h"

namespace shardwright {

// What becomes of a model's input if it is split along its second dimension, as tokens are.
struct TokenFlow {
  // Whether the split reaches the queries of an attention, or a scan or a convolution that
  // exchanges what it needs.
  bool reaches_attention = false;
  // The first other operator that needs other ranks' tokens.
  std::optional<std::string> mixing;
};

TokenFlow follow_tokens(const Graph& graph, int input);

}  // namespace shardwright
