#pragma once

#include <memory>

#include "shardwright/core/schedule/schedule.h"

// What one rank does in a step, as data. The executor runs it, the planner prices it, and the dry
// run prints it. A model without a pipeline is a pipeline of one stage.

namespace shardwright {

// Units are the flat buffers of sharded parameters. A list of them ascends.
using UnitList = std::vector<int>;

// What happens when a pass comes to a module that needs other units than the last one did. The
// steps are taken in the order of the fields, and then the pass waits for `needed`.
struct Visit {
  UnitList needed;
  UnitList freed;
  // Those that are needed now come first, and then those that are fetched ahead.
  std::vector<int> gathered;
  UnitList reduced;

  bool operator==(const Visit&) const = default;
};
using Visits = std::vector<Visit>;

struct Instruction {
  enum class Kind : uint8_t {
    // A forward or a backward pass of one micro-batch in one stage. The collectives of tp, cp and
    // ep are part of its operators.
    kCompute,
    kSend,
    kReceive,
    // Copies each weight that stages share from the first of them to the others. The runtime
    // does so before the ranks open the step, since they then agree on which weights have changed.
    kSendTiedWeights,
    // One all-reduce, on the device, of the loss, its weight and a flag.
    kSumLoss,
    // The ranks agree on the outcome, and finish the reductions that no pass has made.
    kSumGradients,
    kSumTiedGradients,
  };

  Kind kind = Kind::kCompute;
  // For a transfer, the action whose result travels.
  Action action;
  int peer = -1;
  // Null without units. The last one needs nothing, and is made when the pass ends. Passes that are
  // alike share them.
  std::shared_ptr<const Visits> visits;
  // The units that this pass reduces for the last time in the step, in that order. Their shards can
  // then be summed over the replicas, beside the rest of the step.
  std::vector<int> completed;
};
using Instructions = std::vector<Instruction>;

// Those of kSumLoss, which are doubles.
constexpr int64_t kLossTotalCount = 3;

struct StepProgram {
  Schedule schedule;
  Instructions instructions;
};

}  // namespace shardwright
