#pragma once

#include "shardwright/core/pipeline/cuts.h"

namespace shardwright {

struct SplitRequest {
  Workload workload;
  // The candidates. The first is kept unless another is clearly faster.
  std::vector<Schedule> schedules;
  // The module that begins each stage but the first. Empty to have them chosen.
  std::vector<std::string> cuts;
  // Empty to have them chosen.
  std::set<std::string> pieces;
  // The pieces that are recomputed whatever the memory.
  std::set<std::string> recomputed;
  double rank_bytes = std::numeric_limits<double>::infinity();
  double state_share = 1;
  // Whether a chosen cut may lie within a block, which then cannot be recomputed as one.
  bool may_cut_blocks = false;
};

struct ModelStage {
  // A path for each call of a piece.
  std::vector<std::string> pieces;
  std::vector<std::string> recomputed;
  // What it hands to the next stage, for that one or a later one. Pieces count over the whole
  // model.
  std::vector<Port> sent;
  std::set<int> parameters_read;
  StageCost cost;
  double fixed_bytes = 0;
  double peak_bytes = 0;
};

struct ModelSplit {
  // Into the request's candidates.
  int schedule = 0;
  std::vector<ModelStage> stages;
  double makespan = std::numeric_limits<double>::infinity();
};

ModelSplit split_into_stages(const Graph& graph, const ModuleCalls& calls,
                             const SplitRequest& request);

}  // namespace shardwright
