#pragma once

#include <optional>
#include <vector>

#include "shardwright/core/layout/layout.h"

namespace shardwright {

// Which elements of a tensor one rank holds, and where its contiguous shard keeps them. Every
// layout reduces to boxes, but a strided split has thousands, so they are kept as products of runs.
struct Footprint {
  // `size` indices of one dimension from `begin`, which the rank's block keeps from index `at`.
  struct Run {
    int64_t begin = 0;
    int64_t size = 0;
    int64_t at = 0;
  };
  using Runs = std::vector<Run>;
  // Ascending runs for each dimension. The patch is their product.
  using Patch = std::vector<Runs>;

  // None is empty. Only a ragged shard has more than one.
  std::vector<Patch> patches;
  // Those of the rank's block, whose first element lies at `offset` of the shard.
  Shape strides;
  int64_t offset = 0;
  int64_t count = 0;
};

Footprint footprint_of(const Layout& layout, const Coordinate& coordinate);

// Where some elements lie in a contiguous shard.
struct Window {
  int64_t offset = 0;
  Shape strides;
};

// Elements that two shards have in common, as one strided copy of as few dimensions as will do.
struct Overlap {
  Shape size;
  Window source;
  Window target;
};

// The order depends only on the arguments, so a sender and a receiver agree on it.
std::vector<Overlap> intersect(const Footprint& source, const Footprint& target);
int64_t common_count(const Footprint& first, const Footprint& second);

// Where `inner` begins in each dimension of `outer`, if it is one box there. Neither may be ragged.
std::optional<Shape> start_within(const Footprint& outer, const Footprint& inner);

// Whether each rank's shard under `inner` lies within its shard under `outer`.
bool contains_everywhere(const Layout& outer, const Layout& inner, const Mesh& mesh);
bool contains_everywhere(const DimLayout& outer, const DimLayout& inner, const Mesh& mesh);

}  // namespace shardwright
