#pragma once

#include <map>

#include "shardwright/core/step/program.h"

// From a rank's share of a schedule to its program, with every gather, reduction and free in place.

namespace shardwright {

// The units that a stage's passes need, in order, with an entry each time that they change.
struct StagePath {
  std::vector<UnitList> forward;
  // They stay gathered from the forward pass to the backward pass.
  UnitList kept;
  std::vector<UnitList> backward;

  bool operator==(const StagePath&) const = default;
};
// By stage.
using StagePaths = std::map<int, StagePath>;

struct UnitPolicy {
  enum class Reduction : uint8_t {
    // It is frozen, or its gradient is held back beyond this step.
    kNone,
    kEachMicroBatch,
    // ZeRO 1: during the last backward pass that uses it.
    kOnce,
    kAfterStep,
  };

  Reduction reduction = Reduction::kEachMicroBatch;
  // ZeRO 1 and 2: it is never freed, and is gathered only if its shards have changed.
  bool stays_gathered = false;
  bool has_changed = true;

  bool operator==(const UnitPolicy&) const = default;
};

struct StepOutline {
  // Whether micro-batches and replicas are weighted by the executor, and not by its caller.
  bool sums_loss = true;
  bool sends_tied_weights = false;
  bool sums_tied_gradients = false;
  StagePaths paths;
  // By unit.
  std::vector<UnitPolicy> units;

  bool operator==(const StepOutline&) const = default;
};

// `order` is this rank's of `order_transfers`.
StepProgram lower_step(const Schedule& schedule, const Instructions& order,
                       const StepOutline& outline);

// Each micro-batch's forward pass and then its backward pass, on one rank.
Schedule single_stage_schedule(int micro_batch_count);

}  // namespace shardwright
