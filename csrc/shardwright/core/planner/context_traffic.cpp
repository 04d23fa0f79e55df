#include "shardwright/core/planner/context_traffic.h"

#include "shardwright/core/context/exchanges.h"
#include "shardwright/core/estimate/moves.h"

namespace shardwright {
namespace {

// As `deal_out_heads` lays a tensor out, of which tp has left `shape`.
LayoutRef layout_by_heads(const Call& call, const Shape& shape, const Parts& context) {
  std::vector<DimLayout> dims = Layout::replicated(shape)->dims();
  const int64_t dim = required(call.integer("heads"));
  if (dim < 0 || shape[dim] == 0) return Layout::make(std::move(dims));
  int64_t group_size = required(call.integer("group_size"));
  const bool has_each_head = call.shape(0)[dim] == required(call.integer("groups")) * group_size;
  if (has_each_head && shape[dim] % group_size != 0) group_size = shape[dim];
  const int64_t groups = has_each_head ? shape[dim] / group_size : shape[dim];
  const auto [by_group, within_group] =
      heads_dealt_out({whole_factor(groups * group_size)}, groups, context);
  dims[dim] = by_group;
  if (has_each_head) dims[dim].insert(dims[dim].end(), within_group.begin(), within_group.end());
  return Layout::make(std::move(dims));
}

}  // namespace

std::optional<int64_t> exchanged_dim(const Graph::Node& node) {
  const bool exchanges = node.name == exchange::kDealOutHeads ||
                         node.name == exchange::kCollectHeads || node.name == exchange::kFetchEdge;
  return exchanges ? node.call.integer("tokens") : std::nullopt;
}

std::optional<int64_t> narrow_window_of(const Usage& usage, int node) {
  const Graph::Node& attention = usage.graph.nodes[node];
  int maker = attention.operands.size() > 3 ? usage.values[attention.operands[3]].maker : -1;
  while (maker >= 0 && usage.graph.nodes[maker].is_view) {
    const Graph::Node& earlier = usage.graph.nodes[maker];
    if (earlier.name == exchange::kWindow) {
      const int64_t reach = required(earlier.call.integer("reach"));
      if (is_narrow_window(reach, attention.call.shape(0)[2])) return reach;
    }
    maker = usage.values[earlier.operands[0]].maker;
  }
  return std::nullopt;
}

ContextTraffic::ContextTraffic(const ContextSplit& split, std::optional<int> position)
    : split_(split), position_(position), mesh_(Mesh::of_shape({split.size})) {}

int64_t ContextTraffic::edge_tokens(int64_t length, int64_t reach) const {
  const Shape bounds = split_further({whole_factor(length)}, split_.parts())[0].bounds;
  return edge_traffic(bounds, position_.value_or(split_.size - 1), reach);
}

const std::vector<ContextMessage>& ContextTraffic::messages_between(const LayoutRef& from,
                                                                    const LayoutRef& to) const {
  const auto [entry, is_new] = moves_.try_emplace({from, to});
  if (!is_new) return entry->second;
  for (const Step& step : plan_reshard(from, to, mesh_)) {
    if (!step.communicates()) continue;
    const int64_t count = recorded_size(step, position_.value_or(split_.size - 1)).second;
    entry->second.push_back({step.kind, step.parts, true, count});
  }
  return entry->second;
}

std::vector<ContextMessage> ContextTraffic::messages_of(const Graph::Node& node,
                                                        const Shape& shape) const {
  const Parts context = split_.parts();
  const int64_t dim = required(exchanged_dim(node));
  if (node.name == exchange::kFetchEdge) {
    const int64_t count = element_count(shape) / shape[dim] *
                          edge_tokens(shape[dim], required(node.call.integer("reach")));
    return {{StepKind::kPermute, context, true, count},
            {StepKind::kPermute, context, false, count}};
  }
  std::vector<DimLayout> dims = Layout::replicated(shape)->dims();
  dims[dim] = split_further(dims[dim], context);
  LayoutRef from = Layout::make(std::move(dims));
  LayoutRef to = layout_by_heads(node.call, shape, context);
  if (node.name == exchange::kCollectHeads) std::swap(from, to);
  std::vector<ContextMessage> all = messages_between(from, to);
  // Ranks that share an operand each have a term of its gradient.
  for (ContextMessage message : messages_between(summed_over(*to, context), from)) {
    message.is_forward = false;
    all.push_back(std::move(message));
  }
  return all;
}

}  // namespace shardwright
