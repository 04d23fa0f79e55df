#pragma once

#include "shardwright/core/graph/graph.h"

namespace shardwright {

// What autograd keeps of an operator, and how much work its backward pass is. How gradients are
// split follows from the operator's rule.
struct Derivative {
  enum class Family : uint8_t {
    kView,
    kStream,
    kProduct,
    kConvolution,
    kAttention,
    kExperts,
    kScan,
    kLookup,
    kLoss
  };
  enum class Keeps : uint8_t {
    kSelectors,  // only masks and indices
    kFactors,    // each operand whose partner has a gradient
    kOperands,
    kResult,
    kAll,
  };

  Family family = Family::kStream;
  Keeps keeps = Keeps::kOperands;
  // The kernels that make one operand's gradient. With none, the result's gradient is handed on.
  int kernel_count = 1;
  // Whether a backward pass that needs its result makes it again, as it does a dequantized weight.
  bool is_repeated = false;

  bool is_product() const {
    return family == Family::kProduct || family == Family::kConvolution ||
           family == Family::kAttention || family == Family::kExperts;
  }
};

Derivative derivative_of(const Graph::Node& node);

}  // namespace shardwright
