#pragma once

#include <map>
#include <set>

#include "shardwright/core/graph/graph.h"
#include "shardwright/core/search/factor_classes.h"

namespace shardwright {

// By class, the parts of an axis that split it.
using Scheme = std::map<int, Parts>;

// The dimensions that the rules tie together form a class, which can be split without moving data
// unless some operator needs it whole. Only values that depend on a parameter have classes. Others,
// such as masks and rotary tables, are whole on every rank and can be sliced to fit anything.
//
// A dimension that is fused from unequal pieces counts as the classes that all its pieces have. For
// queries, keys and values, those are the KV heads.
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
  // It is -1 for a class that some tensor has twice.
  int node_that_needs_whole(int member) const { return classes_.cause_of(member); }

  LayoutRef layout_under(const Scheme& scheme, int value) const;

 private:
  using Nodes = std::vector<const Graph::Node*>;
  struct Fusion {
    Nodes nodes;
    std::vector<Product> pieces;
  };

  void add_value(int value);
  std::vector<int> add_factors(const Graph::Node& node);
  void tie_node(const Graph::Node& node, bool cut_dim, bool other_dims);
  void fuse(const Nodes& unequal_cuts);
  bool line_up_pieces(Fusion& fusion, int64_t extent);
  void give_up(const Nodes& nodes, bool frees_pieces);
  Product with_shared_classes(const Product& product) const;
  Product shared_classes(const Fusion& fusion) const;
  int64_t extent_of(const Product& product) const;
  DimLayout dim_under(const Scheme& scheme, const Product& product, std::set<int>& used) const;

  const Graph& graph_;
  FactorClasses classes_;
  std::vector<bool> has_classes_;
  // The first still has the class of each fused dimension.
  std::vector<std::vector<Product>> products_;
  std::vector<std::vector<Product>> dims_;
  std::vector<Product> sorted_;
  std::map<int, Fusion> fusions_;
};

}  // namespace shardwright
