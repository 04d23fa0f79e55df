#pragma once

#include <vector>

#include "shardwright/core/layout/layout.h"

namespace shardwright {

// Where a box's elements lie in a contiguous shard.
struct Window {
  int64_t offset = 0;
  Shape strides;
};

// A rectangular piece of a tensor that one rank holds.
struct Box {
  Shape start;
  Shape size;
  Window window;
};

// Every layout reduces to a list of boxes for each rank. None of them is empty.
std::vector<Box> boxes_of(const Layout& layout, const Coordinate& coordinate);

// Elements that two shards have in common, and where each keeps them.
struct Overlap {
  Shape size;
  Window source;
  Window target;
};

// The order depends only on the arguments, so a sender and a receiver agree on it.
std::vector<Overlap> intersect(const std::vector<Box>& source, const std::vector<Box>& target);

// Whether each rank's shard under `inner` lies within its shard under `outer`. May say no for
// ragged layouts where the answer is yes.
bool contains_everywhere(const Layout& outer, const Layout& inner, const Mesh& mesh);

}  // namespace shardwright
