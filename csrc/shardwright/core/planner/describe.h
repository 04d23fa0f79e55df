#pragma once

#include "shardwright/core/planner/estimate.h"

// What the runtime and people need to know of the plan that was chosen.

namespace shardwright {

struct ModelStage {
  // A path for each call of a piece.
  std::vector<std::string> pieces;
  // Those that are recomputed to save memory.
  std::vector<std::string> recomputed;
  // What it hands to the next stage, for that one or a later one. ModelPieces count over the whole
  // model.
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

struct PlannedCollective {
  std::string kind;
  std::vector<int> ranks;
  // The larger of the rank's input and output.
  int64_t bytes = 0;
  int64_t count = 0;
  // The degree that calls for it.
  std::string axis;
};

// One rank's in one step, but for the few bytes with which ranks agree.
std::vector<PlannedCollective> collectives_of(const Usage& usage, const JobRequest& request,
                                              const Estimate& estimate, int rank);

}  // namespace shardwright
