#pragma once

#include "shardwright/core/planner/estimate.h"
#include "shardwright/core/step/lowering.h"

// Derives from a captured model what the runtime learns in its first step: a rank's units, and the
// paths that its passes take through them.

namespace shardwright {

// Where a plan keeps the parameters, which are given by their values in the graph.
struct Holdings {
  // The modules that gather parameters, if they are sharded. The first module to list a parameter
  // has it in one of its flat buffers.
  std::vector<std::pair<std::string, std::vector<int>>> sites;
  std::vector<std::set<int>> by_stage;
};

// One place in the pipeline.
struct PlaceOutline {
  StepOutline step;
  // Those that its stages compute with.
  std::set<int> parameters;
  // The parameters in each unit's flat buffer.
  std::vector<std::vector<int>> units;
};

PlaceOutline outline_of(const Usage& usage, const Estimate& estimate, const Holdings& holdings,
                        int place);

}  // namespace shardwright
