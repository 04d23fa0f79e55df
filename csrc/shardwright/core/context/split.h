#pragma once

#include <vector>

#include "shardwright/core/layout/axis_part.h"
#include "shardwright/core/shape.h"

// Who attends to what when a sequence is split over ranks.
//
// Outside attention a rank holds one run of tokens, with all heads. Inside, the ranks form a grid.
// Neighbours share their tokens and take different heads (Ulysses), and ranks with the same heads
// pass their keys around a ring. Either side of the grid may be 1.

namespace shardwright {

struct ContextSplit {
  int size = 1;
  // How many ranks deal out the heads. It divides `size`.
  int head_ways = 1;

  int ring_size() const { return size / head_ways; }
  const char* method() const {
    if (head_ways == 1) return "ring";
    return head_ways == size ? "ulysses" : "hybrid";
  }
  // The ranks are neighbours on a mesh's first axis.
  Parts parts() const { return simplified({{0, size, 1}}); }
  Parts ring_parts() const { return simplified({{0, ring_size(), head_ways}}); }
  bool operator==(const ContextSplit&) const = default;
};

// One of `count` runs whose sizes differ by one at most. even_share({0, 10}, 4, 3) is [7, 10).
Range even_share(Range whole, int64_t count, int64_t index);

// The tokens whose queries and keys a place on the ring has: an early and a late run, so that all
// places do the same work under a causal mask. Of 8 tokens, place 0 of 2 has [0, 2) and [6, 8).
std::vector<Range> zigzag_runs(int64_t length, int ring_size, int place);

// Query heads, and the KV heads that they read. All of those serve equally many of them.
struct Heads {
  Range query;
  Range key;

  bool operator==(const Heads&) const = default;
};

// Attention takes a rank's heads in a few rounds, so that one's data travel while another computes.
// The result is by round, and then by way. A KV head goes to several ways if they outnumber the KV
// heads, and a way may get nothing.
std::vector<std::vector<Heads>> rounds_of_heads(int64_t query_heads, int64_t key_heads,
                                                const ContextSplit& split);

// Whether two rounds read the same keys, which then travel only once.
bool share_keys(const std::vector<Heads>& first, const std::vector<Heads>& second);

}  // namespace shardwright
