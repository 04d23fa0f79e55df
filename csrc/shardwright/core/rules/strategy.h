#pragma once

#include <vector>

#include "shardwright/core/cost/network.h"
#include "shardwright/core/rules/signature.h"

namespace shardwright {

// One way to run a call: the layouts in which the local kernel takes and gives its tensors.
struct Strategy {
  std::vector<DimLayout> factors;
  std::vector<LayoutRef> operands;
  std::vector<LayoutRef> results;
  // What it costs to bring the operands there. Zero if no rank has to talk.
  double seconds = 0;
  // Set if the kernel runs on flat shards of this ragged layout, to which operands are broadcast.
  LayoutRef flat;
  // Whether the dimension of the signature's `pieces` stays split, as the last of `factors` says.
  bool keeps_pieces_split = false;
};

struct StrategyRequest {
  const Call& call;
  const Signature& signature;
  const std::vector<LayoutRef>& layouts;
  const Mesh& mesh;
  // Whether replicated + pending stays pending. The backward pass wants that, so that gradients are
  // added up before they are reduced. The forward pass does not: it would save both forms.
  bool accumulates = false;
  const Network& network = one_host();
};

// Keeps the operands' own splits as far as they agree, and moves as little as it can otherwise.
// Ties break on operand order, so every rank makes the same choice.
Strategy choose_strategy(const StrategyRequest& request);

}  // namespace shardwright
