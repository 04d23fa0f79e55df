#pragma once

#include "shardwright/core/search/choices.h"

// Both spread a split to every neighbour that can follow it without communication, and then give
// the nodes at its border their cheapest options.

namespace shardwright {

// Propagation: only the pinned nodes' splits are spread.
Picks spread_pins(const Choices& choices);

// One cut of recursive programming (Wang et al., 2021). Operators are visited from the heaviest,
// and take the split that costs least with all that follows it, against those already decided.
Picks cut_from_heaviest(const Choices& choices, double byte_price);

}  // namespace shardwright
