#include "shardwright/core/search/tensor_parallel.h"

#include <algorithm>
#include <set>

#include "shardwright/core/search/factor_classes.h"

namespace shardwright {
namespace {

using Product = FactorClasses::Product;

// The classes of the dimensions of each value that depends on a parameter. Other values, such as
// masks and rotary tables, are whole on every rank and can be sliced to fit anything.
struct Ties {
  FactorClasses classes;
  std::map<int, std::vector<Product>> dims_of_value;

  std::set<int> classes_in(int value) const {
    std::set<int> found;
    const auto dims = dims_of_value.find(value);
    if (dims == dims_of_value.end()) return found;
    for (const Product& dim : dims->second) {
      for (const int member : classes.finest(dim)) found.insert(member);
    }
    return found;
  }

  void add_value(int value, const Shape& shape) {
    std::vector<Product>& dims = dims_of_value[value];
    for (const int64_t extent : shape) dims.push_back({classes.add(extent)});
  }
};

void tie_node(Ties& ties, const Graph& graph, const Graph::Node& node) {
  const auto is_tracked = [&](int value) { return ties.dims_of_value.contains(value); };
  if (std::ranges::none_of(node.operands, is_tracked)) return;
  std::vector<int> members;
  if (node.signature) {
    for (const auto& factor : node.signature->factors) {
      members.push_back(ties.classes.add(factor.extent));
      if (factor.splitting == Splitting::kNever) ties.classes.keep_whole({members.back()});
    }
  }
  const auto tie = [&](int value, const FactorDims* factors) {
    const std::vector<Product>& dims = ties.dims_of_value.at(value);
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      Product product;
      if (factors != nullptr) {
        for (const int factor : (*factors)[dim]) product.push_back(members[factor]);
      }
      ties.classes.unify(dims[dim], product);
    }
  };
  for (size_t index = 0; index < node.operands.size(); ++index) {
    if (!is_tracked(node.operands[index])) continue;
    tie(node.operands[index], node.signature ? &node.signature->operands[index].dims : nullptr);
  }
  for (size_t index = 0; index < node.results.size(); ++index) {
    const int value = node.results[index];
    if (value < 0 || is_tracked(value)) continue;
    ties.add_value(value, graph.values[value].type.shape);
    if (node.signature) tie(value, &node.signature->results[index].dims);
  }
}

Ties tie_dimensions(const Graph& graph) {
  Ties ties;
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].is_parameter) ties.add_value(value, graph.values[value].type.shape);
  }
  for (const Graph::Node& node : graph.nodes) tie_node(ties, graph, node);
  // One axis cannot split a tensor twice.
  for (const auto& [value, dims] : ties.dims_of_value) {
    std::set<int> seen;
    for (const Product& dim : dims) {
      for (const int member : ties.classes.finest(dim)) {
        if (!seen.insert(member).second) ties.classes.keep_whole({member});
      }
    }
  }
  return ties;
}

// What splitting one class would gain and cost.
struct Candidate {
  int member = 0;
  double weights = 0;
  std::set<int> nodes;
  // Values that are left pending in the forward pass, and those whose gradients are.
  std::set<int> pending_values;
  std::set<int> pending_gradients;
  double reduced_elements = 0;
};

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
    return ties.dims_of_value.contains(value) && !ties.classes_in(value).contains(member);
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
  for (const auto& [value, dims] : ties.dims_of_value) {
    if (!graph.values[value].is_parameter || dims.size() < 2) continue;
    for (const int member : ties.classes_in(value)) {
      if (!ties.classes.is_whole(member)) by_member[member].weights += size_of(graph, value);
    }
  }
  const std::vector<int> base = bases_of_views(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Graph::Node& node = graph.nodes[index];
    std::set<int> touched;
    for (const int value : node.operands) touched.merge(ties.classes_in(value));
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

std::map<int, Parts> choose_classes(const std::vector<Candidate>& candidates, const Ties& ties,
                                    const AxisPart& axis) {
  std::map<int, Parts> chosen;
  std::map<int, Parts> used_by_node;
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
    const int64_t extent = ties.classes.extent(candidate.member);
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

LayoutRef layout_under(const std::map<int, Parts>& chosen, const Ties& ties, int value,
                       const Shape& shape) {
  if (element_count(shape) == 0) return Layout::replicated(shape);
  std::vector<DimLayout> dims;
  for (const Product& product : ties.dims_of_value.at(value)) {
    DimLayout& dim = dims.emplace_back();
    for (const int member : ties.classes.finest(product)) {
      const auto parts = chosen.find(member);
      dim.push_back(chunked_factor(ties.classes.extent(member),
                                   parts == chosen.end() ? Parts{} : parts->second));
    }
  }
  return Layout::make(std::move(dims));
}

// The dimension of a weight that survives a product with it.
std::optional<int> output_dim(const Graph& graph, const Ties& ties, const std::vector<int>& base,
                              int weight) {
  for (const Graph::Node& node : graph.nodes) {
    if (!node.signature) continue;
    const Signature& signature = *node.signature;
    for (size_t index = 0; index < node.operands.size(); ++index) {
      if (base[node.operands[index]] != weight || node.operands.size() < 2 ||
          signature.operands[index].linearity != Linearity::kScaled) {
        continue;
      }
      const std::set<int> kept = ties.classes_in(node.results[0]);
      const std::vector<Product>& dims = ties.dims_of_value.at(weight);
      for (int dim = 0; dim < std::ssize(dims); ++dim) {
        const Product members = ties.classes.finest(dims[dim]);
        if (!members.empty() && kept.contains(members[0])) return dim;
      }
    }
  }
  return std::nullopt;
}

// A large weight that no class splits for free, such as a QKV product fused from unequal pieces, is
// split all the same. Its output is then gathered where an operator needs it whole.
void split_large_leftovers(std::map<int, LayoutRef>& layouts, const Graph& graph, const Ties& ties,
                           const AxisPart& axis) {
  std::optional<double> smallest_split;
  for (const auto& [value, layout] : layouts) {
    if (!layout->is_split() || layout->shape().size() < 2) continue;
    smallest_split =
        std::min(size_of(graph, value), smallest_split.value_or(size_of(graph, value)));
  }
  const std::vector<int> base = bases_of_views(graph);
  for (auto& [value, layout] : layouts) {
    if (layout->is_split() || layout->shape().size() != 2) continue;
    const std::optional<int> dim = output_dim(graph, ties, base, value);
    if (!dim) continue;
    // A small projection to few features, such as a lone KV head's, is not worth a collective.
    const bool narrows = layout->shape()[*dim] < layout->shape()[1 - *dim];
    if (narrows && size_of(graph, value) < smallest_split.value_or(0)) continue;
    std::vector<DimLayout> dims = layout->dims();
    dims[*dim] = {chunked_factor(layout->shape()[*dim], {axis})};
    layout = Layout::make(std::move(dims));
  }
}

}  // namespace

std::map<int, LayoutRef> split_parameters(const Graph& graph, const AxisPart& axis) {
  const Ties ties = tie_dimensions(graph);
  const std::map<int, Parts> chosen = choose_classes(find_candidates(graph, ties), ties, axis);
  std::map<int, LayoutRef> layouts;
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (!graph.values[value].is_parameter) continue;
    layouts[value] = layout_under(chosen, ties, value, graph.values[value].type.shape);
  }
  split_large_leftovers(layouts, graph, ties, axis);
  return layouts;
}

}  // namespace shardwright
