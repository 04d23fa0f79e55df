#pragma once

#include <algorithm>

#include "shardwright/core/shape.h"

// How a head that is fused with its loss works through its logits. The planner prices the same.

namespace shardwright {

// Below these, the logits take less than the bookkeeping would.
constexpr int64_t kFewestFusedClasses = 256;
constexpr int64_t kFewestFusedLogits = 1U << 20U;

// A rank's part of a head's product.
struct HeadSizes {
  int64_t rows = 0;
  int64_t features = 0;
  int64_t classes = 0;

  // The classes in a tile. With `most_rows`, it has no more logits than so many rows do.
  int64_t tile_width(bool is_on_cpu, int64_t most_rows) const {
    constexpr int64_t kFewestTiles = 4;
    // A CPU wants its tile in the cache, and an accelerator few kernels.
    const int64_t elements = is_on_cpu ? 1U << 20U : 1U << 26U;
    const int64_t height = std::max<int64_t>(rows, 1);
    // Each tile adds to the hidden states' gradient, which must not outweigh the tile itself.
    const int64_t wanted = std::max({elements / height, features, int64_t{1}});
    const int64_t width = round_up(std::clamp<int64_t>(classes / kFewestTiles, 1, wanted), 64);
    return most_rows > 0 ? std::clamp<int64_t>(most_rows * classes / height, 1, width) : width;
  }

  // The rows whose logits wait in the memory that a trained weight's gradient is about to take.
  int64_t parked_rows() const {
    // With fewer rows than this share of the features, it would take that memory too early.
    constexpr int64_t kFeaturesPerParkedRow = 4;
    return rows * kFeaturesPerParkedRow < features ? 0 : std::min(rows, features);
  }
};

}  // namespace shardwright
