#pragma once

#include <set>

#include "shardwright/core/graph/graph.h"

// Chooses the modules that a pipeline deals out to its stages. A stage runs the model's own forward
// pass, and skips the stage modules of other stages. It repeats the inter-module operators that
// come before its own modules, on shapes alone wherever it lacks the data.

namespace shardwright {

// Finds the first call of a module, or of any module in it. Fails if there is none.
int first_call_under(const ModuleCalls& calls, const std::string& path);

// Returns by call the values that it hands on other than by returning them, as a block does whose
// router's logits a hook collects.
std::vector<std::vector<int>> leaked_values(const Graph& graph, const ModuleCalls& calls);

// Returns the paths of the stage modules: the blocks, and the largest modules beside them. A module
// gives way to those in it if it hands on values other than by returning them, if it holds a module
// that `cuts` names, or if `stage_count` stages could not be balanced otherwise. One stage has no
// such needs.
std::set<std::string> choose_stage_modules(const Graph& graph, const ModuleCalls& calls,
                                           const std::vector<double>& node_seconds, int stage_count,
                                           const std::vector<std::string>& cuts);

// Replaces each block among `modules` with the modules in it.
std::set<std::string> parts_of_blocks(const ModuleCalls& calls, std::set<std::string> modules);

// Lists the outermost calls of these modules, as indices into `calls`.
std::vector<int> calls_of_stage_modules(const ModuleCalls& calls,
                                        const std::set<std::string>& paths);

}  // namespace shardwright
