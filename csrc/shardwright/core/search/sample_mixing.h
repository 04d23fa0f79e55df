#pragma once

#include <map>
#include <optional>
#include <string>

#include "shardwright/core/graph/graph.h"

namespace shardwright {

// Where a value counts samples: its dimension `dim` is `outer` x samples x the rest.
struct SampleDim {
  int dim = 0;
  int64_t outer = 1;
};

// What runs of the model with other numbers of rows have shown, which one graph cannot.
struct RowHints {
  // For some values, the dimension that grows with the rows, or -1 if none does.
  std::map<int, int> growing_dims;
  // The values that are arange(rows).
  std::vector<int> row_numbers;
};

struct RowFlow {
  // By value. One that has been crossed may still have rows, as batch norm's result has.
  std::vector<std::optional<SampleDim>> dims;
  // By value, whether its own operator has moved data between rows, or may have. An operator
  // without a rule may have, and so may a draw that is neither one number nor made row by row.
  std::vector<bool> is_crossed;
  // By node, the values that its results depend on.
  std::vector<std::vector<int>> reads;
};

// Follows the rows of the batch through the operators' signatures. Integers count as reals do.
RowFlow follow_rows(const Graph& graph, const RowHints& hints);

// For each of `values`, or nothing for one that has no samples or is -1.
std::vector<std::optional<SampleDim>> find_sample_dims(const Graph& graph,
                                                       const std::vector<int>& values);

}  // namespace shardwright
