#pragma once

#include "shardwright/runtime/context/mask.h"
#include "shardwright/runtime/kernels/fused_attention.h"

// Attention of some queries to some of their keys, in a form that can be merged with the rest.
// Tensors are (rows, heads, tokens, features), where keys and values may have fewer heads.

namespace shardwright {

// A score is the product of a query and a key times `scale`, and then `cap * tanh(score / cap)`.
struct Scoring {
  double scale = 1;
  std::optional<double> cap;
};

// Merges a tile's attention into `total`. `inputs` hold all of a rank's tokens, and `total` what
// earlier tiles have given, in full precision.
void attend_to_tile(const QueryKeyValue& inputs, const Tile& tile, const Scoring& scoring,
                    const Attended& total);

// Adds the tile's share to `gradients`. `total` is of all tiles, with a finite `log_sum`.
void add_tile_gradients(const QueryKeyValue& inputs, const Tile& tile, const Scoring& scoring,
                        const Attended& total, const at::Tensor& result_gradient,
                        const QueryKeyValue& gradients);

}  // namespace shardwright
