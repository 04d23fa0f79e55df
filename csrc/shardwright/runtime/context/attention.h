#pragma once

#include "shardwright/runtime/context/tile_kernels.h"

// Attention on a sequence that is split over the ranks of cp. core/context/split.h has the scheme.

namespace shardwright {

// Whether the queries' tokens are split over their mesh's cp ranks, and the rest suits too.
bool is_in_context(const QueryKeyValue& inputs);

// What some models add to the usual scores. Neither goes with dropout.
struct ScoreExtras {
  // As `Scoring` has it.
  std::optional<double> cap;
  // Each head's score for one more key, whose value is zero.
  std::optional<at::Tensor> sinks;
};

// Computes scaled_dot_product_attention with grouped heads.
at::Tensor attend_in_context(const QueryKeyValue& inputs, AttentionMask& mask, double dropout,
                             std::optional<double> scale, const ScoreExtras& extras = {});

}  // namespace shardwright
