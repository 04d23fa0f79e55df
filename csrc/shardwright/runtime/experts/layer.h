#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace shardwright {

// Adds `scale` times a low-rank product to the first or the second product of each expert.
struct ExpertAdapter {
  int64_t product = 0;
  double scale = 1;
};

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
  std::vector<ExpertAdapter> adapters;
};

struct ExpertsResult {
  at::Tensor tokens;
  // By expert, the tokens of which this rank is the first to have a copy: a row for all, and one
  // for those that are no padding. It is undefined if the rank has nothing to count.
  at::Tensor load;
};

// Runs the layer. `operands` are those of `experts_rule`, and may be plain. Where the weights are
// split by expert, tokens travel to them, so all those ranks must call this together. `is_real`
// has a flag for each token that is no padding, or is undefined if none is.
ExpertsResult run_experts(const ExpertLayer& layer, const std::vector<at::Tensor>& operands,
                          const at::Tensor& is_real);

}  // namespace shardwright
