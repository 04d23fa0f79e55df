#pragma once

#include "shardwright/core/cost/cluster.h"
#include "shardwright/core/graph/graph.h"

// Models and clusters for the tests of the search.

namespace shardwright::testing {

int add_input(Graph& graph, const Shape& shape, bool is_parameter);
int add_node(Graph& graph, const char* name, const std::vector<int>& operands,
             std::vector<Argument> arguments = {});

struct LlamaSize {
  int64_t block_count = 1;
  int64_t heads = 32;
  int64_t key_heads = 8;
  int64_t tokens = 2048;
};

// A stack of Llama's blocks with a sum for a loss. The parameters of a block are its first norm, q,
// k, v, o, its second norm, gate, up and down.
std::pair<Graph, ModuleCalls> llama_blocks(const LlamaSize& size);

// Hosts of eight GPUs.
Cluster gpu_cluster();

}  // namespace shardwright::testing
