#pragma once

#include "shardwright/core/planner/estimate.h"

// Describes the chosen plan: its stages for the runtime, and its operators for people.

namespace shardwright {

struct ModelStage {
  // A path for each call of a stage module.
  std::vector<std::string> modules;
  // Those that are recomputed to save memory.
  std::vector<std::string> recomputed;
  StageCost cost;
  // Held however many micro-batches are in flight.
  double fixed_bytes = 0;
};

std::vector<ModelStage> stages_of(const Estimate& estimate);

// An argument or a result of a module's call.
struct CallPort {
  int call = 0;
  bool is_output = false;
  int index = 0;
};

// What given stages need from each other for one way of calling the model.
struct Crossings {
  // By cut, what the stage before it hands on, for the next one or a later one.
  std::vector<std::vector<CallPort>> sent;
  // By stage.
  std::vector<std::set<int>> parameters_read;
  // A stage module that hands on values other than by returning them is run again by later stages,
  // without the modules in it. These are the calls of those, each with that of its stage module.
  std::map<int, int> inner_calls;
};

// `stages` has the paths of each stage's modules. What the modules in `storing` do not return is
// taken to cross in their attributes. Fails if this call cannot pass through these stages.
Crossings crossings_of(const Graph& graph, const ModuleCalls& calls,
                       const std::vector<std::set<std::string>>& stages,
                       const std::set<std::string>& storing);

// By node, the call that runs it itself.
std::vector<int> innermost_calls(const ModuleCalls& calls, size_t node_count);

// A line for each operator whose ranks do different work, in the first of the blocks that are
// alike: "model.layers.0.mlp.down_proj: mm of [16, 56 over tp], [56 over tp, 32] gives [16, 32],
// pending ..."
std::vector<std::string> operators_of(const Usage& usage, const TensorSplit& split);

}  // namespace shardwright
