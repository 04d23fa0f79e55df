#pragma once

#include "shardwright/core/step/lowering.h"

// Counts the collectives in lowered programs, so that the forecast does not count them by hand.

namespace shardwright {

// Returns a unit's policy in a step that follows an update of the weights.
UnitPolicy warm_policy(int zero_stage, bool is_trained);

// How often a unit is gathered and reduced.
struct UnitCounts {
  // For each micro-batch, on average.
  double forward_gathers = 0;
  double backward_gathers = 0;
  double reductions = 0;
  // Whatever the number of micro-batches.
  double step_gathers = 0;
  double step_reductions = 0;
};

// Returns them by stage and unit.
std::map<std::pair<int, int>, UnitCounts> count_unit_traffic(const StepProgram& program,
                                                             const StepOutline& outline);

// What the search assumes before it has cut a model into stages.
struct UsualCounts {
  // Of a unit that has others before and after it.
  UnitCounts unit;
  // The times in a step that all ranks wait for a few bytes from each other.
  int agreements = 0;
  // Whether gradients can be summed during the last backward pass.
  bool sums_early = false;
};

const UsualCounts& usual_counts(int zero_stage, bool is_pipelined);

}  // namespace shardwright
