#pragma once

#include "shardwright/core/search/places.h"
#include "shardwright/core/search/pricing.h"

// The ways in which each place can be split, from the rule table, and their prices, from the cost
// model and the reshard planner.

namespace shardwright {

struct Option {
  Scheme scheme;
  // Of a tensor: its layout, and the parts over which its readers leave its gradient pending.
  LayoutRef layout;
  // Of an operator, these are the parts over which its ranks do different work.
  Parts parts;
  std::shared_ptr<const Strategy> strategy;
  // Those over which a pending gradient passes through it, as through a KV head on several ranks.
  Parts passing;
};

// One part of the tensor-parallel axis that is to be given out.
struct AxisCut {
  AxisPart part;
  // By place, what earlier cuts have decided. Empty for the first.
  std::vector<Option> earlier;
  // By place of a tensor, the class that must be split, or -1 if none may.
  std::map<int, int> pins;
  // Classes that no new split may begin with.
  std::set<int> barred;
};

struct PricedOptions {
  // By place.
  std::vector<std::vector<Option>> options;
  Choices choices;
};

PricedOptions price_options(const Places& places, const AxisCut& cut, const Pricing& pricing,
                            Moves& moves);

// `scheme`, with a class split further. What is left of the part goes to the class's successors.
Scheme with_split(const Places& places, Scheme scheme, int member, const AxisPart& part);

}  // namespace shardwright
