#pragma once

#include <limits>

#include "shardwright/core/search/places.h"
#include "shardwright/core/search/pricing.h"

// The three ways to choose how each operator is split over the tensor-parallel axis.

namespace shardwright {

enum class Method : uint8_t { kDynamic, kRecursive, kPropagation };

// What the user has laid down for one size of the axis.
struct Annotations {
  std::map<int, LayoutRef> parameters;
  std::vector<Constraint> constraints;
};

struct SplitSearch {
  const Places& places;
  const Pricing& pricing;
  const Annotations& annotations;
  bool may_split_tokens = true;
};

// The fastest that the method finds within the limit, or else the leanest. Propagation has no use
// for the limit.
TensorPlan search_splits(const SplitSearch& search, Method method,
                         double byte_limit = std::numeric_limits<double>::infinity());

// Sequence parallel: the parameters stay as `plan` has them, and the activations between them are
// split by tokens wherever that saves memory for little traffic.
TensorPlan with_split_activations(const Places& places, const TensorPlan& plan,
                                  Annotations pinned = {});

TensorPlan with_annotations(TensorPlan plan, const Annotations& annotations);

}  // namespace shardwright
