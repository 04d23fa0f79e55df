#pragma once

#include "shardwright/core/planner/estimate.h"

// Describes the chosen plan: its stages for the runtime, and its operators for people.

namespace shardwright {

struct ModelStage {
  // A path for each call of a stage module.
  std::vector<std::string> modules;
  // Those that are recomputed to save memory.
  std::vector<std::string> recomputed;
  // What it hands to the next stage, for that one or a later one. Its ports count the stage
  // modules of the whole model.
  std::vector<Port> sent;
  std::set<int> parameters_read;
  StageCost cost;
  // Held however many micro-batches are in flight.
  double fixed_bytes = 0;
};

std::vector<ModelStage> stages_of(const Estimate& estimate);

// A line for each operator whose ranks do different work, in the first of the blocks that are
// alike: "model.layers.0.mlp.down_proj: mm of [16, 56 over tp], [56 over tp, 32] gives [16, 32],
// pending ..."
std::vector<std::string> operators_of(const Usage& usage, const TensorSplit& split);

}  // namespace shardwright
