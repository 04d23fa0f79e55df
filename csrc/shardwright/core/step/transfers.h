#pragma once

#include "shardwright/core/schedule/simulate.h"
#include "shardwright/core/step/program.h"

// From a schedule to the order of each rank's sends and receives, and the proof that it finishes.

namespace shardwright {

// Each tensor of a payload begins at a multiple of so many bytes, which kernels may expect.
constexpr int64_t kPayloadAlignment = 64;

// Fails unless every micro-batch passes through every stage once, and back unless there is no
// backward pass at all, with each stage on one rank and its actions in a possible order.
void check_complete(const Schedule& schedule);

// Checks the schedule, and gives each rank its computations and transfers. All transfers stand in
// one order, that in which `costs` say that they become ready, so two ranks always agree on which
// comes next. A receive stands before the action during which its data is expected.
std::vector<Instructions> order_transfers(const Schedule& schedule, const StageCosts& costs);

// Fails unless the programs finish even if every send and receive blocks until its peer gets there,
// and they match by their order alone.
void check_transfers(const Schedule& schedule, const std::vector<Instructions>& programs);

// The pairs of a pipeline's `ranks` that exchange data, each sorted, in ascending order.
std::vector<std::pair<int, int>> pipeline_edges(const std::vector<int>& ranks,
                                                const std::vector<int>& rank_of_stage);
// Fails for a list with repeats, or with ranks that the job lacks.
void check_pipeline_ranks(const std::vector<int>& ranks, int job_size);

}  // namespace shardwright
