#pragma once

#include <string>
#include <vector>

#include "shardwright/core/cost/network.h"
#include "shardwright/core/reshard/step.h"

namespace shardwright {

// The meshes that a plan was made for must outlive it.
using ReshardPlan = std::vector<Step>;

// The cheapest of the ways that the planner knows. It depends on global facts alone, so every rank
// makes the same plan.
ReshardPlan plan_reshard(const LayoutRef& from, const LayoutRef& to, const Mesh& mesh,
                         const Network& network = one_host());
ReshardPlan plan_reshard(const LayoutRef& from, const Mesh& from_mesh, const LayoutRef& to,
                         const Mesh& to_mesh, const Network& network = one_host());

// Zero exactly when the plan needs no communication.
double estimate_seconds(const ReshardPlan& plan, int element_size = Cost::kNominalElementSize);

const char* to_string(StepKind kind);
// "reduce_scatter (sum) over tp: [8, 4], pending sum over tp -> [8 over tp, 4]"
std::string to_string(const Step& step);
// A line for each step, with its estimated time.
std::string to_string(const ReshardPlan& plan, int element_size);

}  // namespace shardwright
