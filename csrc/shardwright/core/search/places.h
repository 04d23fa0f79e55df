#pragma once

#include <set>

#include "shardwright/core/graph/usage.h"
#include "shardwright/core/search/ties.h"

namespace shardwright {

// Where a strategy search has something to decide, whatever the number of ranks: the operators and
// the tensors that depend on a parameter. A view that only renames dimensions is the tensor that it
// views, and folded blocks share their places.
struct Places {
  struct Place {
    bool is_operator = false;
    // The first node, or the first value, that it stands for.
    int index = 0;
    double count = 0;
  };
  // An operator reads or makes a tensor.
  struct Link {
    int tensor = 0;
    int operation = 0;
    bool is_result = false;
    int index = 0;
    double count = 0;
  };

  Places(const Usage& own_usage, const Ties& own_ties);

  const Usage& usage;
  const Ties& ties;
  std::vector<Place> places;
  std::vector<Link> links;
  // By value: the value that it views or itself, and that one's place or -1.
  std::vector<int> base_of;
  std::vector<int> place_of;
  // By base: the result of a module through which all its readers get it. Only there can a plan
  // change its layout; elsewhere dispatch decides. Their layouts are not set.
  std::map<int, Constraint> gates;
  // The bases that nothing reads but the caller.
  std::set<int> outputs;
  // Data parallel splits the first. No parameter has the second, which count tokens or pixels.
  std::set<int> batch_classes;
  std::set<int> token_classes;
  // The class that goes on where one has too few elements, as query heads do after KV heads.
  std::map<int, int> successors;
};

}  // namespace shardwright
