#pragma once

#include <cstddef>
#include <tuple>
#include <vector>

// What is left of a strategy search once everything has a price: an option for each node, so that
// the nodes and the edges between them take the least time within a limit on memory.

namespace shardwright {

struct Price {
  double seconds = 0;
  double bytes = 0;

  Price operator+(const Price& other) const {
    return {seconds + other.seconds, bytes + other.bytes};
  }
  // With memory at so many seconds a byte.
  double at(double byte_price) const { return seconds + byte_price * bytes; }
};

// An option's index for each node.
using Picks = std::vector<int>;

struct Choices {
  struct Node {
    // The first splits nothing further.
    std::vector<Price> options;
    // Otherwise it is a tensor, which serves the operators around it.
    bool is_operator = true;
    bool is_pinned = false;
    // Of a tensor, by option: into how many shards it is split. It may be left empty.
    std::vector<int> shard_counts;
  };
  struct Edge {
    int first = 0;
    int second = 0;
    // A row for each option of `first`.
    std::vector<double> seconds;
  };

  std::vector<Node> nodes;
  std::vector<Edge> edges;

  int option_count(int node) const { return static_cast<int>(nodes[node].options.size()); }

  double seconds_of(const Edge& edge, const Picks& picks) const {
    return edge.seconds[picks[edge.first] * option_count(edge.second) + picks[edge.second]];
  }

  Price price_of(const Picks& picks) const {
    Price total;
    for (size_t node = 0; node < nodes.size(); ++node)
      total = total + nodes[node].options[picks[node]];
    for (const Edge& edge : edges) total.seconds += seconds_of(edge, picks);
    return total;
  }
};

}  // namespace shardwright
