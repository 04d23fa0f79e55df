#pragma once

#include <string>
#include <vector>

#include "shardwright/core/shape.h"

namespace shardwright {

// The most that a bin may hold of one thing, such as tokens or image patches.
struct BinBudget {
  std::string name;
  int64_t limit = 0;
  // By sample.
  Shape amounts;
};

// The samples of each bin, ascending. It is best-fit decreasing by the first budget, among the bins
// in which the others hold too. Fails for a sample that exceeds a budget on its own.
std::vector<std::vector<int>> pack_into_bins(const std::vector<BinBudget>& budgets);

}  // namespace shardwright
