#pragma once

#include "shardwright/core/estimate/kernel.h"
#include "shardwright/core/graph/usage.h"

namespace shardwright {

// How large the shards of a model's values are: on one rank, or else wherever they are largest.
class Shards {
 public:
  explicit Shards(const Usage& usage, std::optional<Coordinate> coordinate = {})
      : usage_(usage), coordinate_(std::move(coordinate)) {}

  const Usage& usage() const { return usage_; }
  const std::optional<Coordinate>& coordinate() const { return coordinate_; }
  Shape shape(const Layout& layout) const;
  // `size` was measured on the captured batch.
  Amount scaled(int value, double size) const;
  Amount bytes(int value, const Layout& layout) const;

 private:
  const Usage& usage_;
  std::optional<Coordinate> coordinate_;
};

// In a layer of experts, the bytes of a copy of each token for each of its experts, and those of
// the features that the first product makes of them and that the second one reads.
struct RoutedSizes {
  Amount tokens;
  Amount features;
};
RoutedSizes routed_sizes(const Shards& shards, const Graph::Node& node,
                         const std::vector<LayoutRef>& operands);

// The kernels of one node in both passes, if it runs in these layouts. An undefined result has a
// null one.
std::vector<Kernel> kernels_of(const Shards& shards, int node,
                               const std::vector<LayoutRef>& operands,
                               const std::vector<LayoutRef>& results);

// The operations of the products that one row takes in both passes. Attention counts whole rows,
// and nothing counts twice for being recomputed.
struct RowFlops {
  double with_weights = 0;
  double between_activations = 0;
};
RowFlops count_row_flops(const Usage& usage);

// Returns a rank's share of a node's inner work, if its first result lies so.
Amount share_of_scan(const Shards& shards, const Graph::Node& node, const Layout& result);

}  // namespace shardwright
