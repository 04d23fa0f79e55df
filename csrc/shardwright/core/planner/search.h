#pragma once

#include "shardwright/core/planner/estimate.h"

namespace shardwright {

struct Ranking {
  // The best first. The others are the best with other degrees, and what else the best one's
  // degrees allow.
  std::vector<Estimate> estimates;
  int64_t candidate_count = 0;
};

// Every candidate gets a rough score, and those that could win are simulated. If nothing fits, the
// first is the leanest. Fails if the model cannot run under any of the degrees.
Ranking search_job(PlannedModel& model, const JobRequest& request);

}  // namespace shardwright
