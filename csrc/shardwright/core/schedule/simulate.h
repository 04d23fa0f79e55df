#pragma once

#include "shardwright/core/schedule/schedule.h"

namespace shardwright {

// One micro-batch in one stage. Any units will do. The defaults make all actions alike.
struct StageCost {
  double forward = 1;
  double input_gradient = 1;
  double weight_gradient = 1;
  // To the next stage, or back from it, if that is on another rank.
  double transfer = 0;
  // What the forward pass keeps, and the part of that which waits for the weight gradient.
  double activations = 1;
  double weight_activations = 1;

  double time_of(Work work) const;
  double both_passes() const { return forward + time_of(Work::kBackward); }
  double memory_change_of(Work work) const;
};
using StageCosts = std::vector<StageCost>;

struct TimedAction {
  Action action;
  double start = 0;
  double end = 0;
};

struct Timeline {
  // By rank.
  std::vector<std::vector<TimedAction>> actions;
  std::vector<double> peak_activations;

  // From the step's start to its end.
  double makespan() const;
  // The longest that one rank takes from its first action to the end of its last. It is the time of
  // a step if ranks do not wait for each other between steps.
  double longest_span() const;
  // The share of `time` in which the busiest rank does not compute.
  double bubble_rate(double time) const;
};

// Every action starts as soon as its rank is free and its input has arrived. The schedule must be
// complete. Fails, naming the actions, if ranks wait for each other.
Timeline simulate(const Schedule& schedule, const StageCosts& costs);

// The same, but the schedule's own weight gradients are ignored, and each backward pass is split.
// A weight gradient runs when a rank would otherwise wait for at least as long, or wait for more
// than `patience` in all, or pass its limit of activations.
struct Filling {
  std::vector<double> activation_limits;
  double patience = 0;
  // Whether the time before a rank's first action counts as waiting.
  bool counts_start = true;
};
Timeline simulate_filling(const Schedule& schedule, const StageCosts& costs,
                          const Filling& filling);

}  // namespace shardwright
