#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace shardwright {

// A layer of routed experts, each two products with a gate between them.
struct ExpertLayer {
  std::string name;
  // Whether the matrices are (experts, inputs, outputs), and not the other way round as in Linear.
  bool is_transposed = false;
  // How the first product's features belong together; see `experts_rule`.
  int64_t blocks = 1;
  int64_t run = 1;
  // From the first product's rows to the second one's. It is given plain shards.
  std::function<at::Tensor(const at::Tensor&)> gate;
};

struct ExpertsResult {
  at::Tensor tokens;
  // By expert, on the host: the tokens of which this rank is the first to have a copy.
  at::Tensor load;
};

// Runs the layer. `operands` are those of `experts_rule`, and may be plain. Where the weights are
// split by expert, tokens travel to them, so all those ranks must call this together.
ExpertsResult run_experts(const ExpertLayer& layer, const std::vector<at::Tensor>& operands);

}  // namespace shardwright
