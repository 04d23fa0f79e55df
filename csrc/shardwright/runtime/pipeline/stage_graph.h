#pragma once

#include <torch/csrc/autograd/function.h>

#include "shardwright/runtime/pipeline/stage_message.h"

namespace shardwright {

// The autograd graph of one micro-batch in one stage, from the tensors that came in to those that
// went out.
class StageGraph {
 public:
  // Makes the tensors that want a gradient part of the graph. They are no leaves, so the stage may
  // write them in place.
  void enter(StageMessage& inputs);
  // Sets the message's `wants_gradient`. The tensors themselves need not be kept.
  void leave(StageMessage& outputs);

  // What becomes of the products that only give a weight its gradient.
  enum class WeightProducts : uint8_t { kLeaveAlone, kAddInPlace, kDefer };

  // Takes a gradient, or an undefined tensor, for each output, and gives one for each input.
  StageMessage run_backward(const std::vector<at::Tensor>& gradients, WeightProducts products);
  void run_weight_gradients();

 private:
  struct Products;

  void split_product(torch::autograd::Node& node, bool defers_weights);
  void split_products(const torch::autograd::edge_list& roots, bool defers_weights);

  std::vector<std::shared_ptr<at::Tensor>> input_gradients_;
  torch::autograd::edge_list outputs_;
  std::shared_ptr<Products> products_;
};

}  // namespace shardwright
