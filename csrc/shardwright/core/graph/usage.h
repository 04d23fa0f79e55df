#pragma once

#include "shardwright/core/cost/cluster.h"
#include "shardwright/core/graph/derivative.h"
#include "shardwright/core/graph/folding.h"

namespace shardwright {

// A captured model, with all that can be known of both passes before any layout is chosen.
struct Usage {
  struct Value {
    // The value whose memory it views or has overwritten, or itself.
    int storage = 0;
    // The node that made it, or -1.
    int maker = -1;
    // Whether it is larger for more samples.
    bool has_samples = false;
    // Whether it is made from parameters alone.
    bool is_weight = false;
    bool has_gradient = false;
    // Whether it is a parameter that ep deals out.
    bool is_expert = false;

    // The rest is set for storages only.
    int last_use = -1;
    // The first node that keeps it for the backward pass, or -1.
    int keeper = -1;
    // The last node that writes to it in place, or -1.
    int last_write = -1;
    // Whether it exists only inside a fused kernel.
    bool is_virtual = false;
  };
  struct Node {
    Derivative derivative;
    bool has_gradient = false;
    // The values that its backward pass reads.
    std::vector<int> kept;
    // Whether it runs in the kernel of an earlier node.
    bool is_fused = false;
    // Whether it is a product with a trained weight, whose gradient a pipeline may put off.
    bool may_defer = false;
    // For a class loss that can be fused with its head, the head's product. Otherwise -1.
    int head = -1;
  };

  Graph graph;
  ModuleCalls calls;
  Folding folding;
  std::vector<Value> values;
  std::vector<Node> nodes;
  double row_count = 1;
  // The fewest in any layer, or zero.
  int64_t expert_count = 0;
  // What runs the graph.
  Software software;

  const Value& storage_of(int value) const { return values[values[value].storage]; }
};

Usage find_usage(Graph graph, ModuleCalls calls, const Software& software = {});

}  // namespace shardwright
