#pragma once

#include "shardwright/core/planner/collective_list.h"
#include "shardwright/core/planner/outline.h"
#include "shardwright/core/settings/settings.h"

namespace shardwright {

// Lowers a plan to the program that one rank will run, and lists that program's collectives in a
// step that follows an update of the weights. Experts are taken to be chosen equally often.
// `settings` may fix the buckets.
std::vector<PricedCollective> price_collectives(const Usage& usage, const JobRequest& request,
                                                const Estimate& estimate, const Holdings& holdings,
                                                const Settings& settings, int rank);

}  // namespace shardwright
