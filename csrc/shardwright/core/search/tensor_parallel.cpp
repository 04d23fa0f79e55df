#include "shardwright/core/search/tensor_parallel.h"

#include <algorithm>

namespace shardwright {
namespace {

using Candidate = ParameterSplitter::Candidate;
using Products = ParameterSplitter::Products;

double size_of(const Graph& graph, int value) {
  return static_cast<double>(element_count(graph.values[value].type.shape));
}

// Gradients of views of one tensor are added up before they are reduced.
std::vector<int> bases_of_views(const Graph& graph) {
  std::vector<int> base(graph.values.size());
  for (int value = 0; value < std::ssize(base); ++value) base[value] = value;
  for (const Graph::Node& node : graph.nodes) {
    if (!node.signature || node.operands.size() != 1 ||
        node.signature->operands[0].linearity != Linearity::kMoved) {
      continue;
    }
    for (const int result : node.results) base[result] = base[node.operands[0]];
  }
  return base;
}

void add_node(Candidate& candidate, int member, int index, const Graph& graph, const Ties& ties,
              const std::vector<int>& base) {
  const Graph::Node& node = graph.nodes[index];
  const auto lacks_it = [&](int value) {
    return ties.has_classes(value) && !ties.contains(value, member);
  };
  candidate.nodes.insert(index);
  for (const int value : node.results) {
    if (lacks_it(value) && !(node.signature && node.signature->pieces))
      candidate.pending_values.insert(value);
  }
  for (const int value : node.operands) {
    if (lacks_it(value) && !graph.values[base[value]].is_parameter) {
      candidate.pending_gradients.insert(base[value]);
    }
  }
}

// Whether a matrix has far more features along its other dimension.
bool is_narrow(const Shape& shape, int dim) {
  constexpr int64_t kLeastRatio = 8;
  return shape.size() == 2 && shape[dim] * kLeastRatio <= shape[1 - dim];
}

// The classes that weights can be split by, each with the size of those weights.
std::map<int, Candidate> classes_of_weights(const Graph& graph, const Ties& ties) {
  std::map<int, Candidate> by_member;
  std::set<int> wide;
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (!graph.values[value].is_parameter || ties.dims_of(value).size() < 2) continue;
    for (const int member : ties.classes_in(value)) {
      if (ties.is_whole(member)) continue;
      by_member[member].weights += size_of(graph, value);
      const int dim = std::ranges::count(ties.dims_of(value)[0], member) > 0 ? 0 : 1;
      if (!is_narrow(graph.values[value].type.shape, dim)) wide.insert(member);
    }
  }
  // The rank of a low-rank pair saves too little for the two reductions that it costs.
  std::erase_if(by_member, [&](const auto& entry) { return !wide.contains(entry.first); });
  return by_member;
}

std::vector<Candidate> find_candidates(const Graph& graph, const Ties& ties) {
  std::map<int, Candidate> by_member = classes_of_weights(graph, ties);
  const std::vector<int> base = bases_of_views(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Graph::Node& node = graph.nodes[index];
    std::set<int> touched;
    for (const int value : node.operands)
      touched.insert(ties.classes_in(value).begin(), ties.classes_in(value).end());
    // The gradient of a split piece of a whole tensor has to be put together again.
    if (node.signature && node.signature->pieces) {
      for (const int value : node.results)
        touched.insert(ties.classes_in(value).begin(), ties.classes_in(value).end());
    }
    for (const int member : touched) {
      const auto candidate = by_member.find(member);
      if (candidate == by_member.end()) continue;
      add_node(candidate->second, member, index, graph, ties, base);
    }
  }
  std::vector<Candidate> candidates;
  for (auto& [member, candidate] : by_member) {
    candidate.member = member;
    for (const auto* values : {&candidate.pending_values, &candidate.pending_gradients}) {
      for (const int value : *values) candidate.reduced_elements += size_of(graph, value);
    }
    if (!candidate.nodes.empty()) candidates.push_back(std::move(candidate));
  }
  std::ranges::stable_sort(candidates, {}, [](const Candidate& candidate) {
    return candidate.reduced_elements / candidate.weights;
  });
  return candidates;
}

Scheme choose_classes(const std::vector<Candidate>& candidates, const Ties& ties,
                      const AxisPart& axis) {
  Scheme chosen;
  std::vector<Parts> used_by_node(ties.graph().nodes.size());
  std::set<int> already_pending;
  for (const Candidate& candidate : candidates) {
    Parts free{axis};
    for (const int node : candidate.nodes)
      free = without(free, used_by_node[node]).value_or(Parts{});
    if (free.empty()) continue;
    // What another class left of the axis is worth taking only if it adds no forward reduction.
    if (free != Parts{axis} && !std::ranges::includes(already_pending, candidate.pending_values)) {
      continue;
    }
    // 2 KV heads on 4 ranks take the major part, and leave the minor part to their query heads.
    const int64_t extent = ties.extent(candidate.member);
    if (position_count(free) % extent == 0) {
      const auto halves = cut_parts(free, position_count(free) / static_cast<int>(extent));
      if (halves) free = halves->first;
    }
    for (const int node : candidate.nodes) {
      used_by_node[node].insert(used_by_node[node].end(), free.begin(), free.end());
    }
    already_pending.insert(candidate.pending_values.begin(), candidate.pending_values.end());
    chosen[candidate.member] = free;
  }
  return chosen;
}

std::map<int, Products> find_products(const Graph& graph, const Ties& ties) {
  const std::vector<int> base = bases_of_views(graph);
  std::map<int, Products> found;
  for (const Graph::Node& node : graph.nodes) {
    if (!node.signature || node.operands.size() < 2) continue;
    const Signature& signature = *node.signature;
    for (size_t index = 0; index < node.operands.size(); ++index) {
      const int weight = base[node.operands[index]];
      if (!graph.values[weight].is_parameter || ties.dims_of(weight).size() != 2 ||
          signature.operands[index].linearity != Linearity::kScaled) {
        continue;
      }
      for (const int dim : {0, 1}) {
        const Ties::Product& members = ties.dims_of(weight)[dim];
        if (members.empty() || !ties.contains(node.results[0], members[0])) continue;
        Products& products = found.try_emplace(weight, Products{dim, {}}).first->second;
        products.results.push_back(node.results[0]);
        if (signature.operands[0].linearity == Linearity::kBias &&
            graph.values[node.operands[0]].is_parameter &&
            graph.values[node.operands[0]].type.shape ==
                Shape{graph.values[weight].type.shape[dim]})
          products.bias = node.operands[0];
        break;
      }
    }
  }
  return found;
}

// Large weights that no class splits for free, such as QKV fused with one KV head, are split all
// the same. Small and narrow ones, such as a router's, are not worth a collective each.
void split_large_leftovers(ParameterSplitter::Split& split, const Graph& graph,
                           const std::map<int, Products>& products, const AxisPart& axis) {
  constexpr double kLeastShare = 0.1;
  double total = 0;
  for (const auto& [value, layout] : split.layouts) total += size_of(graph, value);
  std::map<Shape, double> left_by_shape;
  for (const auto& [value, own] : products) {
    if (!split.layouts[value]->is_split())
      left_by_shape[graph.values[value].type.shape] += size_of(graph, value);
  }
  for (const auto& [value, own] : products) {
    LayoutRef& layout = split.layouts[value];
    if (layout->is_split() || left_by_shape[layout->shape()] < kLeastShare * total ||
        is_narrow(layout->shape(), own.output_dim) ||
        is_narrow(layout->shape(), 1 - own.output_dim))
      continue;
    std::vector<DimLayout> dims = layout->dims();
    dims[own.output_dim] = {chunked_factor(layout->shape()[own.output_dim], {axis})};
    if (own.bias >= 0) split.layouts[own.bias] = Layout::make({dims[own.output_dim]});
    layout = Layout::make(std::move(dims));
    for (const int result : own.results) split.gathered.emplace(value, result);
  }
}

}  // namespace

ParameterSplitter::ParameterSplitter(const Ties& ties)
    : ties_(ties),
      candidates_(find_candidates(ties.graph(), ties)),
      products_(find_products(ties.graph(), ties)) {}

ParameterSplitter::Split ParameterSplitter::split(const AxisPart& axis) const {
  const Graph& graph = ties_.graph();
  const Scheme chosen = choose_classes(candidates_, ties_, axis);
  Split split;
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].is_parameter) split.layouts[value] = ties_.layout_under(chosen, value);
  }
  split_large_leftovers(split, graph, products_, axis);
  return split;
}

}  // namespace shardwright
