#pragma once

#include "shardwright/runtime/context/tile_kernels.h"

// Attention on a sequence that is split over the ranks of cp. core/context/split.h has the scheme.

namespace shardwright {

// Whether the queries' tokens are split over their mesh's cp ranks, and the rest suits too.
bool is_in_context(const QueryKeyValue& inputs);

// Computes scaled_dot_product_attention with grouped heads.
at::Tensor attend_in_context(const QueryKeyValue& inputs, AttentionMask& mask, double dropout,
                             std::optional<double> scale);

}  // namespace shardwright
