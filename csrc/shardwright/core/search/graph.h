#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/rules/signature.h"

namespace shardwright {

// One forward pass, as the rule table sees it.
struct Graph {
  struct Value {
    OperandType type;
    bool is_parameter = false;
    // An input whose first dimension counts samples.
    bool is_batch = false;
    bool is_trained = false;
  };
  struct Node {
    std::string name;
    Call call;
    // Nothing for an operator that runs on whole tensors.
    std::optional<Signature> signature;
    // Indices into `values`. A result that the operator left undefined is -1.
    std::vector<int> operands;
    std::vector<int> results;
    bool is_view = false;
    // Whether shapes alone do not say what it returns, as for `item` and `nonzero`.
    bool needs_data = false;
    bool is_random = false;
  };

  std::vector<Value> values;
  // In the order in which they ran.
  std::vector<Node> nodes;
};

}  // namespace shardwright
