#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "shardwright/core/layout/layout.h"

namespace shardwright {

// Placements are PyTorch's way to write a layout: one entry for each mesh axis.

struct Replicate {
  bool operator==(const Replicate&) const = default;
};

struct Shard {
  int dim = 0;
  bool operator==(const Shard&) const = default;
};

struct Partial {
  ReduceOp reduce = ReduceOp::kSum;
  bool operator==(const Partial&) const = default;
};

struct RaggedShard {
  int dim_count = 1;
  std::vector<int64_t> units;
  bool operator==(const RaggedShard&) const = default;
};

using Placement = std::variant<Replicate, Shard, Partial, RaggedShard>;
using Placements = std::vector<Placement>;

LayoutRef layout_from(const Placements& placements, const Mesh& mesh,
                      std::span<const int64_t> shape);

// The layout in which the rank at each index of the mesh holds a shard of the given shape.
LayoutRef layout_from_shards(const Placements& placements, const Mesh& mesh,
                             const std::vector<Shape>& shard_shapes);

// Gives nothing for a layout that placements cannot express.
std::optional<Placements> placements_of(const Layout& layout, const Mesh& mesh);

}  // namespace shardwright
