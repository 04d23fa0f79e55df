#pragma once

#include <limits>

#include "shardwright/core/schedule/long_schedule.h"
#include "shardwright/core/shape.h"

// Where to cut a model into stages, and what each stage recomputes.

namespace shardwright {

// One stage module, and the inter-module operators after it.
struct Segment {
  struct Way {
    StageCost cost;
    // The most that it holds for one micro-batch, in either pass.
    double peak_bytes = 0;
  };

  Way plain;
  Way recomputed;
  // Its weights, their gradients and the optimizer's state; and apart from those, the gradients
  // that exist only from its backward pass on.
  double state_bytes = 0;
  double late_bytes = 0;
  // The state of weights that an earlier segment has too. A stage without that one has its own.
  double shared_bytes = 0;
  int shares_with = -1;
  // The time that a cut before it would take.
  double transfer = 0;
  bool may_begin_stage = true;
  bool may_be_recomputed = false;
};

struct StageChoice {
  // Indices of segments.
  Range segments;
  // Those before this one are recomputed, where they may be.
  int64_t recomputed_end = 0;
  StageCost cost;
  double state_bytes = 0;
  // What a running micro-batch needs beyond what it keeps.
  double scratch_bytes = 0;
};

struct Staging {
  std::vector<StageChoice> stages;
  // By rank.
  std::vector<double> ends;
  std::vector<double> peak_bytes;

  StageCosts costs() const;
  double makespan() const;
  double most_bytes() const;
};

struct CutRequest {
  const std::vector<Segment>& segments;
  const LongSchedule& schedule;
  // Unless empty, the first segment of each stage but the first.
  std::vector<int> cuts;
  double rank_bytes = std::numeric_limits<double>::infinity();
  // Added to each of a stage's passes.
  double seconds_per_action = 0;
  // Whether cuts are then moved while that shortens the simulated step.
  bool refines = true;
};

// The stages with which the schedule is fastest, with no more recomputation than memory demands. If
// none fit, the leanest. Fails if there are too few places to cut.
Staging choose_stages(const CutRequest& request);

}  // namespace shardwright
