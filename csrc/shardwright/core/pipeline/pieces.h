#pragma once

#include <set>

#include "shardwright/core/graph/graph.h"

// A stage of an unmodified model runs the model's own forward pass, and skips the *pieces* of other
// stages. The operators between pieces are *glue*. Every stage repeats the glue before its pieces,
// on shapes alone wherever it lacks the data.

namespace shardwright {

// The first call of a module, or of any module in it. Fails if there is none.
int first_call_under(const ModuleCalls& calls, const std::string& path);

// The paths of the pieces: the blocks, and the largest modules beside them. A module gives way to
// those in it if it hands on values other than by returning them, if it holds a module that `cuts`
// names, or if `stage_count` stages could not be balanced otherwise. One stage has no such needs.
std::set<std::string> choose_pieces(const Graph& graph, const ModuleCalls& calls,
                                    const std::vector<double>& node_seconds, int stage_count,
                                    const std::vector<std::string>& cuts);

// The same, with each block giving way to the modules in it.
std::set<std::string> parts_of_blocks(const ModuleCalls& calls, std::set<std::string> pieces);

// The outermost calls of these modules, as indices into `calls`.
std::vector<int> calls_of_pieces(const ModuleCalls& calls, const std::set<std::string>& paths);

}  // namespace shardwright
