#pragma once

#include "shardwright/core/schedule/schedule.h"

// The schedules that have a name. Each takes any number of micro-batches.

namespace shardwright {

// "gpipe", "1f1b", "zb-h1", "interleaved", "interleaved-zb" and "zb-v".
const std::vector<std::string>& schedule_names();

// How many stages a rank has under this schedule unless the cuts say otherwise.
int usual_stages_per_rank(const std::string& name);

Schedule named_schedule(const std::string& name, int rank_count, int stage_count,
                        int micro_batch_count);

// One stage on each rank, which runs `leads[rank]` forward passes and then alternates.
Schedule alternating_schedule(const std::vector<int>& leads, int micro_batch_count);

}  // namespace shardwright
