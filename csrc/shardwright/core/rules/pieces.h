#pragma once

#include <optional>

#include "shardwright/core/rules/strategy.h"

namespace shardwright {

// The strategy that leaves the dimension of a signature's `pieces` split, if its operands allow it.
std::optional<Strategy> keep_pieces_split(const StrategyRequest& request);

}  // namespace shardwright
