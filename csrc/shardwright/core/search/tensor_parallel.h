#pragma once

#include <set>

#include "shardwright/core/search/ties.h"

namespace shardwright {

// Splits a model's parameters from its graph alone, without prices.
//
// A class that no operator needs whole costs only the reductions over it. Classes are taken in
// order of reduced activations per split parameter, at most one per operator. For a transformer
// this finds Megatron's plan: the MLP's width, the KV heads and the vocabulary.
class ParameterSplitter {
 public:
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

  explicit ParameterSplitter(const Ties& ties);

  struct Split {
    // Of each parameter, by its index in the graph's values.
    std::map<int, LayoutRef> layouts;
    // The products with each weight that no class splits. They must be gathered at once, or their
    // split would spread to all that is added to them.
    std::multimap<int, int> gathered;
  };
  Split split(const AxisPart& axis) const;

  // Where a matrix of weights is multiplied.
  struct Products {
    // Its dimension that survives.
    int output_dim = 0;
    std::vector<int> results;
    int bias = -1;
  };

 private:
  const Ties& ties_;
  std::vector<Candidate> candidates_;
  std::map<int, Products> products_;
};

}  // namespace shardwright
