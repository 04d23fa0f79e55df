#pragma once

#include <random>

#include "shardwright/core/schedule/simulate.h"

namespace shardwright {

inline StageCosts random_costs(std::mt19937& random, int stage_count) {
  std::uniform_real_distribution<double> time(0.1, 2);
  StageCosts costs(stage_count);
  for (StageCost& cost : costs)
    cost = {time(random), time(random), time(random), time(random) / 4, 1, 0.5};
  return costs;
}

}  // namespace shardwright
