#include "shardwright/core/search/ties.h"

#include <algorithm>

#include "shardwright/core/layout/segments.h"

namespace shardwright {
namespace {

const Signature::Pieces* pieces_of(const Graph::Node& node) {
  return node.signature && node.signature->pieces ? &*node.signature->pieces : nullptr;
}

int large_value(const Graph::Node& node) {
  return pieces_of(node)->are_joined ? node.results[0] : node.operands[0];
}

// Several slices may cut one tensor, and are unequal only together.
std::set<const Graph::Node*> find_unequal_cuts(const Graph& graph) {
  std::map<std::pair<int, int>, std::vector<const Graph::Node*>> by_dim;
  for (const Graph::Node& node : graph.nodes) {
    if (const auto* pieces = pieces_of(node))
      by_dim[{large_value(node), pieces->dim}].push_back(&node);
  }
  std::set<const Graph::Node*> unequal;
  for (const auto& [dim, nodes] : by_dim) {
    std::set<int64_t> sizes;
    for (const Graph::Node* node : nodes) {
      for (const Range& range : pieces_of(*node)->ranges) sizes.insert(range.size());
    }
    // A cache starts empty.
    if (pieces_of(*nodes[0])->are_joined) sizes.erase(0);
    if (sizes.size() > 1) unequal.insert(nodes.begin(), nodes.end());
  }
  return unequal;
}

// A factory such as new_zeros gathers nothing, and what it makes whole can be sliced for free.
bool is_factory(const Graph::Node& node) {
  return node.signature &&
         std::ranges::none_of(node.signature->operands, &Signature::Operand::is_read);
}

}  // namespace

Ties::Ties(const Graph& graph)
    : graph_(graph),
      has_classes_(graph.values.size()),
      products_(graph.values.size()),
      dims_(graph.values.size()),
      sorted_(graph.values.size()) {
  for (int value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].is_parameter) add_value(value);
  }
  const std::set<const Graph::Node*> unequal = find_unequal_cuts(graph);
  Nodes postponed;
  for (const Graph::Node& node : graph.nodes) {
    if (std::ranges::none_of(node.operands, [&](int value) { return has_classes(value); }))
      continue;
    if (unequal.contains(&node)) postponed.push_back(&node);
    tie_node(node, !unequal.contains(&node), true);
  }
  fuse(postponed);
  for (size_t value = 0; value < dims_.size(); ++value) {
    Product& sorted = sorted_[value];
    for (Product& product : products_[value]) {
      product = classes_.finest(product);
      const Product& dim = dims_[value].emplace_back(with_shared_classes(product));
      sorted.insert(sorted.end(), dim.begin(), dim.end());
    }
    std::ranges::sort(sorted);
  }
  // One axis cannot split a tensor twice.
  classes_.blame(-1);
  for (const Product& sorted : sorted_) {
    for (size_t index = 1; index < sorted.size(); ++index) {
      if (sorted[index] == sorted[index - 1]) classes_.keep_whole({sorted[index]});
    }
  }
}

void Ties::add_value(int value) {
  has_classes_[value] = true;
  for (const int64_t extent : graph_.values[value].type.shape)
    products_[value].push_back({classes_.add(extent)});
}

std::vector<int> Ties::add_factors(const Graph::Node& node) {
  std::vector<int> members;
  if (!node.signature) return members;
  for (const auto& factor : node.signature->factors) {
    members.push_back(classes_.add(factor.extent));
    if (factor.splitting == Splitting::kNever) classes_.keep_whole({members.back()});
  }
  return members;
}

void Ties::tie_node(const Graph::Node& node, bool cut_dim, bool other_dims) {
  classes_.blame(static_cast<int>(&node - graph_.nodes.data()));
  const std::vector<int> members = add_factors(node);
  const int cut = pieces_of(node) != nullptr ? pieces_of(node)->dim : -1;
  const auto stays_whole = [&](int factor) {
    return node.signature->factors[factor].splitting == Splitting::kNever;
  };
  const auto product_of = [&](const FactorDims* factors, int dim) {
    Product product;
    if (factors == nullptr) return product;
    for (const int factor : (*factors)[dim]) product.push_back(members[factor]);
    return product;
  };
  const auto is_tied = [&](int dim) { return dim == cut ? cut_dim : other_dims; };
  const auto tie = [&](int value, const FactorDims* factors) {
    for (int dim = 0; dim < std::ssize(products_[value]); ++dim) {
      if (!is_tied(dim)) continue;
      if (is_factory(node) && std::ranges::any_of((*factors)[dim], stays_whole)) continue;
      classes_.unify(products_[value][dim], product_of(factors, dim));
    }
  };
  for (size_t index = 0; index < node.operands.size(); ++index) {
    const FactorDims* factors = node.signature ? &node.signature->operands[index].dims : nullptr;
    if (has_classes(node.operands[index])) tie(node.operands[index], factors);
  }
  for (size_t index = 0; index < node.results.size(); ++index) {
    const int value = node.results[index];
    if (value < 0 || (has_classes(value) && other_dims)) continue;
    if (other_dims) add_value(value);
    if (node.signature) tie(value, &node.signature->results[index].dims);
  }
}

// A fusion holds as long as its pieces share a class that can be split.
void Ties::fuse(const Nodes& unequal_cuts) {
  std::set<int> in_parameters;
  for (int value = 0, count = graph_.parameter_count(); value < count; ++value) {
    for (const Product& dim : products_[value])
      std::ranges::copy(classes_.finest(dim), std::inserter(in_parameters, in_parameters.end()));
  }
  Nodes others;
  for (const Graph::Node* node : unequal_cuts) {
    const Product large = classes_.finest(products_[large_value(*node)][pieces_of(*node)->dim]);
    const bool is_fused = large.size() == 1 && in_parameters.contains(large[0]);
    (is_fused ? fusions_[large[0]].nodes : others).push_back(node);
  }
  give_up(others, false);
  for (auto& [member, fusion] : fusions_) {
    if (is_whole(member) || !line_up_pieces(fusion, extent(member))) fusion.pieces.clear();
  }
  const auto has_failed = [&](const auto& entry) {
    return is_whole(entry.first) || classes_.finest({entry.first}) != Product{entry.first} ||
           shared_classes(entry.second).empty();
  };
  for (auto failed = fusions_.begin();
       (failed = std::ranges::find_if(fusions_, has_failed)) != fusions_.end();) {
    const auto entry = fusions_.extract(failed);
    give_up(entry.mapped().nodes, true);
  }
}

// Returns whether all nodes cut the dimension at the same places, and leave none of it out.
bool Ties::line_up_pieces(Fusion& fusion, int64_t extent) {
  std::map<std::pair<int64_t, int64_t>, std::vector<Product>> by_range;
  for (const Graph::Node* node : fusion.nodes) {
    const Signature::Pieces& cut = *pieces_of(*node);
    for (size_t index = 0; index < cut.ranges.size(); ++index) {
      const Range range = cut.ranges[index];
      const int value = (cut.are_joined ? node->operands : node->results)[index];
      if (range.size() == 0) continue;
      by_range[{range.begin, range.end}].push_back(
          has_classes(value) ? products_[value][cut.dim] : Product{classes_.add(range.size())});
    }
  }
  int64_t end = 0;
  for (const auto& [range, products] : by_range) {
    if (range.first != std::exchange(end, range.second)) return false;
  }
  if (end != extent || by_range.size() < 2) return false;
  for (const auto& [range, products] : by_range) {
    for (const Product& product : products) classes_.unify(products[0], product);
    fusion.pieces.push_back(products[0]);
  }
  return true;
}

// What is cut from a whole dimension can be sliced for free, so `frees_pieces` leaves it open.
void Ties::give_up(const Nodes& nodes, bool frees_pieces) {
  for (const Graph::Node* node : nodes) {
    const Signature::Pieces& cut = *pieces_of(*node);
    if (frees_pieces && !cut.are_joined) {
      classes_.blame(static_cast<int>(node - graph_.nodes.data()));
      classes_.keep_whole(products_[node->operands[0]][cut.dim]);
    } else {
      tie_node(*node, true, false);
    }
  }
}

Ties::Product Ties::with_shared_classes(const Product& product) const {
  Product members;
  for (const int member : classes_.finest(product)) {
    const auto fusion = fusions_.find(member);
    const Product own = fusion == fusions_.end() ? Product{member} : shared_classes(fusion->second);
    members.insert(members.end(), own.begin(), own.end());
  }
  return members;
}

// Small pieces need not have them, such as the B and C that all heads of a Mamba layer share.
Ties::Product Ties::shared_classes(const Fusion& fusion) const {
  constexpr int64_t kLeastRatio = 10;
  int64_t total = 0;
  for (const Product& piece : fusion.pieces) total += extent_of(piece);
  for (const int64_t least_extent : {int64_t{0}, total / kLeastRatio}) {
    std::optional<Product> shared;
    for (const Product& piece : fusion.pieces) {
      if (extent_of(piece) < least_extent) continue;
      const Product own = with_shared_classes(piece);
      if (!shared) shared = own;
      std::erase_if(*shared, [&](int member) {
        return is_whole(member) || !std::ranges::count(own, member);
      });
    }
    if (shared && !shared->empty()) return *shared;
  }
  return {};
}

int64_t Ties::extent_of(const Product& product) const {
  int64_t total = 1;
  for (const int member : product) total *= extent(member);
  return total;
}

bool Ties::contains(int value, int member) const {
  return std::ranges::binary_search(sorted_[value], member);
}

// A class that a tensor has twice is split where it comes first.
DimLayout Ties::dim_under(const Scheme& scheme, const Product& product, std::set<int>& used) const {
  DimLayout dim;
  for (const int member : classes_.finest(product)) {
    const auto fusion = fusions_.find(member);
    if (fusion == fusions_.end()) {
      const auto parts = used.insert(member).second ? scheme.find(member) : scheme.end();
      dim.push_back(
          chunked_factor(extent(member), parts == scheme.end() ? Parts{} : parts->second));
      continue;
    }
    Scheme shared;
    Parts parts;
    for (const int own : shared_classes(fusion->second)) {
      if (!used.insert(own).second || !scheme.contains(own)) continue;
      shared[own] = scheme.at(own);
      parts.insert(parts.end(), shared[own].begin(), shared[own].end());
    }
    std::vector<DimLayout> pieces;
    for (const Product& piece : fusion->second.pieces) {
      std::set<int> none;
      const DimLayout own = canonical(dim_under(shared, piece, none));
      // A piece without the classes is cut evenly, and whatever needs it whole gathers it.
      pieces.push_back(is_split(own) ? own : canonical({chunked_factor(extent_of(piece), parts)}));
    }
    std::ranges::copy(concatenated(pieces).value_or(DimLayout{whole_factor(extent(member))}),
                      std::back_inserter(dim));
  }
  return dim;
}

LayoutRef Ties::layout_under(const Scheme& scheme, int value) const {
  const Shape& shape = graph_.values[value].type.shape;
  if (element_count(shape) == 0 || !has_classes(value)) return Layout::replicated(shape);
  std::vector<DimLayout> dims;
  std::set<int> used;
  for (const Product& product : products_[value]) dims.push_back(dim_under(scheme, product, used));
  return Layout::make(std::move(dims));
}

}  // namespace shardwright
