#include "shardwright/core/search/ties.h"

#include <algorithm>
#include <set>

namespace shardwright {

Ties::Ties(const Graph& graph)
    : graph_(graph),
      has_classes_(graph.values.size()),
      dims_(graph.values.size()),
      sorted_(graph.values.size()) {
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].is_parameter) add_value(value);
  }
  for (const Graph::Node& node : graph.nodes) tie_node(node);
  for (size_t value = 0; value < dims_.size(); ++value) {
    Product& sorted = sorted_[value];
    for (Product& dim : dims_[value]) {
      dim = classes_.finest(dim);
      sorted.insert(sorted.end(), dim.begin(), dim.end());
    }
    std::ranges::sort(sorted);
    // One axis cannot split a tensor twice.
    for (size_t index = 1; index < sorted.size(); ++index) {
      if (sorted[index] == sorted[index - 1]) classes_.keep_whole({sorted[index]});
    }
  }
}

void Ties::add_value(int value) {
  has_classes_[value] = true;
  for (const int64_t extent : graph_.values[value].type.shape)
    dims_[value].push_back({classes_.add(extent)});
}

void Ties::tie_node(const Graph::Node& node) {
  if (std::ranges::none_of(node.operands, [&](int value) { return has_classes(value); })) return;
  std::vector<int> members;
  if (node.signature) {
    for (const auto& factor : node.signature->factors) {
      members.push_back(classes_.add(factor.extent));
      if (factor.splitting == Splitting::kNever) classes_.keep_whole({members.back()});
    }
  }
  const auto tie = [&](int value, const FactorDims* factors) {
    for (size_t dim = 0; dim < dims_[value].size(); ++dim) {
      Product product;
      if (factors != nullptr) {
        for (const int factor : (*factors)[dim]) product.push_back(members[factor]);
      }
      classes_.unify(dims_[value][dim], product);
    }
  };
  for (size_t index = 0; index < node.operands.size(); ++index) {
    if (!has_classes(node.operands[index])) continue;
    tie(node.operands[index], node.signature ? &node.signature->operands[index].dims : nullptr);
  }
  for (size_t index = 0; index < node.results.size(); ++index) {
    const int value = node.results[index];
    if (value < 0 || has_classes(value)) continue;
    add_value(value);
    if (node.signature) tie(value, &node.signature->results[index].dims);
  }
}

bool Ties::contains(int value, int member) const {
  return std::ranges::binary_search(sorted_[value], member);
}

LayoutRef Ties::layout_under(const Scheme& scheme, int value) const {
  const Shape& shape = graph_.values[value].type.shape;
  if (element_count(shape) == 0 || !has_classes(value)) return Layout::replicated(shape);
  std::vector<DimLayout> dims;
  // A class that a tensor has twice is split where it comes first.
  std::set<int> used;
  for (const Product& product : dims_[value]) {
    DimLayout& dim = dims.emplace_back();
    for (const int member : product) {
      const auto parts = used.insert(member).second ? scheme.find(member) : scheme.end();
      dim.push_back(
          chunked_factor(extent(member), parts == scheme.end() ? Parts{} : parts->second));
    }
  }
  return Layout::make(std::move(dims));
}

}  // namespace shardwright
