#pragma once

#include "shardwright/core/rules/strategy.h"

namespace shardwright {

// Runs the call on flat ragged shards, if it treats every element alike: an element-wise operator,
// or a reduction of everything.
std::optional<Strategy> keep_ragged(const StrategyRequest& request);

// The layout of whole rows that is nearest to a ragged one. Other operators take that instead, so
// that only the rows at the ends of a range move.
LayoutRef with_whole_rows(const Layout& ragged);

}  // namespace shardwright
