#pragma once

#include <map>

#include "shardwright/core/reshard/plan.h"

namespace shardwright::testing {

// What running a plan on dense data showed.
struct Simulation {
  // Empty if every rank ended with the right shard.
  std::string fault;
  // By rank, in elements: the most that it held at once, and its source and target shards together.
  std::map<int, int64_t> peak;
  std::map<int, int64_t> own;
};

// Runs the plan as the runtime does: each rank follows its own routes, and sees only its own shard
// and the messages that are addressed to it.
Simulation simulate(const ReshardPlan& plan, const LayoutRef& from, const Mesh& from_mesh,
                    const LayoutRef& to, const Mesh& to_mesh);

// The time of the direct box exchange on one mesh, counted element by element: each rank receives
// what it lacks from the ranks of its own replica.
double direct_exchange_seconds(const Layout& from, const Layout& to, const Mesh& mesh,
                               const Network& network);

}  // namespace shardwright::testing
