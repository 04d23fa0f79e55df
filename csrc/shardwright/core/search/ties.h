#pragma once

#include <map>

#include "shardwright/core/graph/graph.h"
#include "shardwright/core/search/factor_classes.h"

namespace shardwright {

// By class, the parts of an axis that split it.
using Scheme = std::map<int, Parts>;

// The dimensions that the rules tie together form a class, which can be split without moving data
// unless some operator needs it whole. Only values that depend on a parameter have classes. Others,
// such as masks and rotary tables, are whole on every rank and can be sliced to fit anything.
class Ties {
 public:
  using Product = FactorClasses::Product;

  // It borrows the graph.
  explicit Ties(const Graph& graph);

  const Graph& graph() const { return graph_; }
  bool has_classes(int value) const { return value >= 0 && has_classes_[value]; }
  // For each dimension, its finest classes, major first.
  const std::vector<Product>& dims_of(int value) const { return dims_[value]; }
  // Ascending.
  const Product& classes_in(int value) const { return sorted_[value]; }
  bool contains(int value, int member) const;
  int64_t extent(int member) const { return classes_.extent(member); }
  bool is_whole(int member) const { return classes_.is_whole(member); }

  LayoutRef layout_under(const Scheme& scheme, int value) const;

 private:
  void add_value(int value);
  void tie_node(const Graph::Node& node);

  const Graph& graph_;
  FactorClasses classes_;
  std::vector<bool> has_classes_;
  std::vector<std::vector<Product>> dims_;
  std::vector<Product> sorted_;
};

}  // namespace shardwright
