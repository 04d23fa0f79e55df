#include "shardwright/core/planner/fused_head.h"

#include "shardwright/core/loss/tile_sizes.h"

namespace shardwright {

std::optional<FusedHead> fused_head_among(Range nodes, const Usage& usage, const Trace& trace,
                                          const JobRequest& request, const Degrees& degrees,
                                          double rows) {
  auto loss = static_cast<int>(nodes.end) - 1;
  while (loss >= nodes.begin && usage.nodes[loss].head < nodes.begin) --loss;
  if (loss < nodes.begin || request.cluster.software.holds_logits) return {};
  const int product = usage.nodes[loss].head;
  const Graph::Node& node = usage.graph.nodes[product];
  const Shards shards(usage);
  const Shape own = shards.shape(*trace.nodes[product].strategy->results[0]);
  const auto tokens =
      std::llround(shards.scaled(node.results[0], static_cast<double>(own[0])).at(rows));
  const Shape& weight = usage.graph.values[node.operands.back()].type.shape;
  if (request.loss_chunk == 0 &&
      (weight[1] < kFewestFusedClasses || tokens * weight[1] < kFewestFusedLogits))
    return {};

  const HeadSizes sizes{tokens, weight[0], own[1]};
  const bool is_trained = usage.values[node.operands.back()].has_gradient;
  const int64_t parked = is_trained ? sizes.parked_rows() : 0;
  const int64_t size = usage.graph.values[node.results[0]].type.element_size;
  const int64_t hidden = sizes.rows * sizes.features;
  const int64_t tile =
      sizes.rows * sizes.tile_width(!request.cluster.device.is_accelerator(), request.loss_chunk);
  // Beside a copy of the hidden states and the weight's gradient lies one of two things: what picks
  // the labels' scores, or the hidden states' gradient and a tile's logits, terms and gradient.
  const int64_t gradient = is_trained ? sizes.classes * sizes.features * size : 0;
  const int64_t lasting = hidden * size + gradient;
  int64_t passing = std::max(12 * hidden, 4 * hidden + tile * (size + 4 + size % 4));
  // A sharded gradient that is pending over cp is copied once more, after the tiles.
  if (degrees.cp > 1 && degrees.fsdp > 1) passing = std::max(passing, gradient);
  return FusedHead{
      product, loss,
      1 - static_cast<double>(parked) / static_cast<double>(std::max<int64_t>(tokens, 1)),
      static_cast<double>(lasting + passing)};
}

}  // namespace shardwright
