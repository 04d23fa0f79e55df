#include "shardwright/core/search/tensor_parallel.h"

#include <algorithm>

namespace shardwright {
namespace {

using Candidate = ParameterSplitter::Candidate;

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
    if (lacks_it(value)) candidate.pending_values.insert(value);
  }
  for (const int value : node.operands) {
    if (lacks_it(value) && !graph.values[base[value]].is_parameter) {
      candidate.pending_gradients.insert(base[value]);
    }
  }
}

std::vector<Candidate> find_candidates(const Graph& graph, const Ties& ties) {
  std::map<int, Candidate> by_member;
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (!graph.values[value].is_parameter || ties.dims_of(value).size() < 2) continue;
    for (const int member : ties.classes_in(value)) {
      if (!ties.is_whole(member)) by_member[member].weights += size_of(graph, value);
    }
  }
  const std::vector<int> base = bases_of_views(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Graph::Node& node = graph.nodes[index];
    std::set<int> touched;
    for (const int value : node.operands)
      touched.insert(ties.classes_in(value).begin(), ties.classes_in(value).end());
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

std::map<int, int> find_output_dims(const Graph& graph, const Ties& ties) {
  const std::vector<int> base = bases_of_views(graph);
  std::map<int, int> found;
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
        if (!members.empty() && ties.contains(node.results[0], members[0]))
          found.try_emplace(weight, dim);
      }
    }
  }
  return found;
}

// A large weight that no class splits for free, such as a QKV product fused from unequal pieces, is
// split all the same. Its output is then gathered where an operator needs it whole.
void split_large_leftovers(std::map<int, LayoutRef>& layouts, const Graph& graph,
                           const std::map<int, int>& output_dims, const AxisPart& axis) {
  std::optional<double> smallest_split;
  for (const auto& [value, layout] : layouts) {
    if (!layout->is_split() || layout->shape().size() < 2) continue;
    smallest_split =
        std::min(size_of(graph, value), smallest_split.value_or(size_of(graph, value)));
  }
  for (const auto& [value, dim] : output_dims) {
    LayoutRef& layout = layouts[value];
    if (layout->is_split()) continue;
    // A small projection to few features, such as a lone KV head's, is not worth a collective.
    const bool narrows = layout->shape()[dim] < layout->shape()[1 - dim];
    if (narrows && size_of(graph, value) < smallest_split.value_or(0)) continue;
    std::vector<DimLayout> dims = layout->dims();
    dims[dim] = {chunked_factor(layout->shape()[dim], {axis})};
    layout = Layout::make(std::move(dims));
  }
}

}  // namespace

ParameterSplitter::ParameterSplitter(const Ties& ties)
    : ties_(ties),
      candidates_(find_candidates(ties.graph(), ties)),
      output_dims_(find_output_dims(ties.graph(), ties)) {}

std::map<int, LayoutRef> ParameterSplitter::split(const AxisPart& axis) const {
  const Graph& graph = ties_.graph();
  const Scheme chosen = choose_classes(candidates_, ties_, axis);
  std::map<int, LayoutRef> layouts;
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].is_parameter) layouts[value] = ties_.layout_under(chosen, value);
  }
  split_large_leftovers(layouts, graph, output_dims_, axis);
  return layouts;
}

}  // namespace shardwright
