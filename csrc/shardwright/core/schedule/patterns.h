#pragma once

#include "shardwright/core/schedule/schedule.h"

// The schedules that have a name. Each takes any number of micro-batches.

namespace shardwright {

struct Pattern {
  const char* name;
  // How many stages a rank has unless the cuts say otherwise, and whether any number will do.
  int stages_per_rank = 1;
  bool loops = false;
  // Whether it puts off the gradients of weights.
  bool splits_backward = false;
  // Whether all forward passes come first, so that memory grows with the micro-batches.
  bool keeps_all_activations = false;
};

// Fails for an unknown name.
const Pattern& pattern_named(const std::string& name);

// "gpipe", "1f1b", "zb-h1", "interleaved", "interleaved-zb", "zb-v", "looped-bfs" and "dualpipe-v".
const std::vector<std::string>& schedule_names();

inline int usual_stages_per_rank(const std::string& name) {
  return pattern_named(name).stages_per_rank;
}

Schedule named_schedule(const std::string& name, int rank_count, int stage_count,
                        int micro_batch_count);

// One stage on each rank, which runs `leads[rank]` forward passes and then alternates.
Schedule alternating_schedule(const std::vector<int>& leads, int micro_batch_count);

}  // namespace shardwright
