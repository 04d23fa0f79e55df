#pragma once

#include <limits>

#include "shardwright/core/pipeline/flow.h"

// Where to cut a model into stages, and what each stage recomputes.

namespace shardwright {

// One piece, and the glue after it.
struct Segment {
  // Its `transfer` is the time that the cut before it would take.
  StageCost cost;
  // Its weights, their gradients and the optimizer's state.
  double state_bytes = 0;
  // What it keeps if it is recomputed.
  double input_bytes = 0;
  bool may_begin_stage = true;
  bool may_be_recomputed = false;
  bool is_recomputed = false;
};

// `state_share` is the part of its stage's state that a rank holds.
std::vector<Segment> segments_of(const Graph& graph, const Flow& flow,
                                 const GraphEstimate& estimate, const DeviceSpeed& device,
                                 double state_share);

struct StageChoice {
  // Indices of segments.
  Range segments;
  std::vector<int> recomputed;
  StageCost cost;
  // Held however many micro-batches are in flight: its state, and one recomputed segment.
  double fixed_bytes = 0;
  double peak_bytes = 0;
};

// The stages with which `schedule` is fastest, with no more recomputation than `rank_bytes` of
// memory demands. `cuts`, unless empty, has the first segment of each stage but the first. Fails,
// saying what would help, if there are too few places to cut or too little memory.
std::vector<StageChoice> choose_stages(const std::vector<Segment>& segments,
                                       const Schedule& schedule, const std::vector<int>& cuts = {},
                                       double rank_bytes = std::numeric_limits<double>::infinity());

}  // namespace shardwright
