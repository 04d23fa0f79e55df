#pragma once

#include <array>

#include "shardwright/core/estimate/moves.h"
#include "shardwright/core/rules/strategy.h"

// Traces what one rank does in both passes under a tensor plan. Layouts flow as they would at run
// time: dispatch's own `choose_strategy` decides each operator, and the reshard planner each move.

namespace shardwright {

struct NodeTrace {
  // How it runs. Folded nodes share one.
  std::shared_ptr<const Strategy> strategy;
  // The layouts in which its operands come.
  std::vector<LayoutRef> arrivals;
  std::vector<Kernel> kernels;
  std::vector<Collective> collectives;
  // The memory that it is the first to keep for the backward pass, and that which a weight gradient
  // keeps if it is put off.
  Amount kept;
  Amount kept_for_weight;
  // What selective recomputation keeps of it.
  Amount product;
  // Beyond all that is kept, while it runs in either pass.
  Amount forward_scratch;
  Amount backward_scratch;
};

// A value that a pipeline sends on before a node, and whose gradient it sends back.
struct Crossing {
  int value = 0;
  int node = 0;
};

// What a trace needs to know to show all that one rank of a job sends. The search does without.
struct TraceSetting {
  std::vector<Crossing> crossings;
  // The input whose tokens are split over the first axis of the plan's mesh, or -1.
  int split_input = -1;
};

// A tensor travels with nothing pending, so its sender may first have to reduce it.
struct TransferTrace {
  std::vector<Collective> collectives;
  Amount bytes;
};

struct Trace {
  std::vector<NodeTrace> nodes;
  // By value, as it was made or last moved by a constraint.
  std::vector<Amount> bytes;
  // By parameter: where its gradient is still pending when the backward pass has made it.
  std::vector<Parts> pending_gradients;
  // By constraint: the layout that it found.
  std::vector<LayoutRef> constrained_from;
  // By crossing: the value's transfer, and its gradient's.
  std::vector<std::array<TransferTrace, 2>> crossings;
};

Trace trace_step(const Shards& shards, const TensorPlan& plan, const Network& network,
                 const TraceSetting& setting = {});

// Adds the backward pass to the trace of a forward pass.
void trace_backward(Trace& trace, const Shards& shards, const TensorPlan& plan, Moves& moves,
                    const TraceSetting& setting);

// How dispatch runs a node whose operands come in these layouts.
Strategy strategy_for(const Graph& graph, const Graph::Node& node,
                      const std::vector<LayoutRef>& layouts, const Moves& moves);

// The copy that a constraint makes, and the Python around it.
inline Kernel constraint_kernel(const Amount& bytes, Work pass) {
  return {.pass = pass, .operator_count = 4, .bytes = bytes * 2};
}

// Whether a constraint stands at a module's results. It then runs in that module's stage, after the
// node before its own first one.
inline bool ends_module(const Constraint& constraint) {
  return constraint.call >= 0 && constraint.is_output && constraint.nodes.begin > 0;
}

// Whether a constraint did more than dispatch would have done without it.
bool changes_split(const Trace& trace, const TensorPlan& plan, size_t constraint);

// What a kernel starts itself: a loss on split classes gathers statistics of each row.
std::optional<Collective> own_collective(const Shards& shards, int node, const Strategy& strategy);

// The parts over which the ranks do different work.
Parts working_parts(const Strategy& strategy);

}  // namespace shardwright
