#include "shardwright/core/search/token_mixing.h"

#include <algorithm>

#include "shardwright/core/context/exchanges.h"
#include "shardwright/core/rules/strategy.h"

namespace shardwright {
namespace {

bool attends_to_split_tokens(const Graph::Node& node, const Layout& query) {
  // Other attention kernels are given whole rows.
  return node.operator_name() == "scaled_dot_product_attention" && query.dims().size() == 4 &&
         is_split(query.dims()[2]);
}

// Ids and masks are small enough to gather.
bool gathers_reals(const Graph::Node& node, const std::vector<LayoutRef>& from,
                   const std::optional<Strategy>& strategy) {
  for (size_t index = 0; index < from.size(); ++index) {
    if (!from[index]->is_split() || node.call.operands[index].kind < NumberKind::kFloating)
      continue;
    if (!strategy || !node.signature) return true;
    if (node.signature->operands[index].is_read && strategy->operands[index] != from[index])
      return true;
  }
  return false;
}

}  // namespace

TokenFlow follow_tokens(const Graph& graph, int input) {
  TokenFlow flow;
  const Shape& shape = graph.values.at(input).type.shape;
  if (shape.size() < 2 || shape[1] < 2) return flow;
  const Mesh mesh = Mesh::of_shape({2});
  std::vector<LayoutRef> layouts;
  layouts.reserve(graph.values.size());
  for (const Graph::Value& value : graph.values)
    layouts.push_back(Layout::replicated(value.type.shape));
  const auto split_along = [&](int value, size_t dim, DimLayout split) {
    std::vector<DimLayout> dims = layouts[value]->dims();
    dims[dim] = std::move(split);
    layouts[value] = Layout::make(std::move(dims));
  };
  split_along(input, 1, {chunked_factor(shape[1], mesh.all_axes())});
  for (const Graph::Node& node : graph.nodes) {
    std::vector<LayoutRef> from;
    from.reserve(node.operands.size());
    for (const int value : node.operands) from.push_back(layouts[value]);
    // Between the marks of an exchange, a rank has all the tokens that it reads.
    if (node.name == exchange::kDealOutHeads || node.name == exchange::kFetchEdge) {
      flow.reaches_attention |= from[0]->is_split();
      continue;
    }
    if (node.name == exchange::kCollectHeads || node.name == exchange::kDropEdge) {
      const auto dim = static_cast<size_t>(required(node.call.integer("tokens")));
      split_along(node.results[0], dim, {chunked_factor(node.call.shape(0)[dim], mesh.all_axes())});
      continue;
    }
    if (std::ranges::none_of(from, &Layout::is_split)) continue;
    if (attends_to_split_tokens(node, *from[0])) {
      flow.reaches_attention = true;
      split_along(node.results[0], 2, from[0]->dims()[2]);
      continue;
    }
    std::optional<Strategy> strategy;
    if (const std::optional<Signature>& signature = node.signature)
      strategy = choose_strategy({node.call, *signature, from, mesh});
    if (!flow.mixing && gathers_reals(node, from, strategy)) flow.mixing = node.name;
    for (size_t index = 0; strategy && index < node.results.size(); ++index) {
      if (node.results[index] >= 0)
        layouts[node.results[index]] = strategy->results[index]->with_pending({});
    }
  }
  return flow;
}

}  // namespace shardwright
