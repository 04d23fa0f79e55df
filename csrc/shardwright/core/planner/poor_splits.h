#pragma once

#include <string>

#include "shardwright/core/planner/profile.h"
#include "shardwright/core/search/ties.h"

namespace shardwright {

// A module that tensor parallel splits badly, in the first of the blocks that are alike.
struct PoorSplit {
  std::string module;
  // Completes "The module ...": "has its result gathered, because split in model.mixer needs ..."
  std::string reason;
};

// Finds large weights that stay whole, tensors that are gathered, and blocks with many collectives.
std::vector<PoorSplit> find_poor_splits(const Usage& usage, const Ties& ties,
                                        const TensorSplit& split);

}  // namespace shardwright
