#pragma once

#include "shardwright/core/schedule/simulate.h"

namespace shardwright {

// A schedule of any length. After its start, each round of micro-batches adds the same time and no
// memory, so two short ones stand for it.
class LongSchedule {
 public:
  explicit LongSchedule(Schedule whole) : sample_(std::move(whole)) {}
  LongSchedule(const std::string& name, int rank_count, int stage_count, int64_t micro_batch_count);

  // The schedule itself, or one like it with fewer micro-batches.
  const Schedule& sample() const { return sample_; }

  // When each rank has finished.
  std::vector<double> ends(const StageCosts& costs) const;

 private:
  Schedule sample_;
  // It has one round less.
  std::optional<Schedule> shorter_;
  double further_rounds_ = 0;
};

}  // namespace shardwright
