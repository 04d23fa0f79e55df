#include "shardwright/core/schedule/long_schedule.h"

#include "shardwright/core/schedule/patterns.h"

namespace shardwright {

LongSchedule::LongSchedule(const std::string& name, int rank_count, int stage_count,
                           int64_t micro_batch_count) {
  int64_t count = micro_batch_count;
  if (!pattern_named(name).keeps_all_activations && count > 5 * int64_t{rank_count}) {
    count = 3 * rank_count + (count % rank_count == 0 ? 0 : 1);
    shorter_ = named_schedule(name, rank_count, stage_count, static_cast<int>(count) - rank_count);
    further_rounds_ = static_cast<double>(micro_batch_count - count) / rank_count;
  }
  sample_ = named_schedule(name, rank_count, stage_count, static_cast<int>(count));
}

std::vector<double> LongSchedule::ends(const StageCosts& costs) const {
  const Timeline timeline = simulate(sample_, costs);
  double further = 0;
  if (shorter_) {
    // A short sample may not yet run at the pace of its busiest rank.
    double round = timeline.makespan() - simulate(*shorter_, costs).makespan();
    std::vector<double> busy(sample_.rank_count());
    for (int stage = 0; stage < sample_.stage_count(); ++stage) {
      double& own = busy[sample_.rank_of_stage[stage]];
      own += costs[stage].both_passes() * sample_.rank_count();
      round = std::max(round, own);
    }
    further = round * further_rounds_;
  }
  std::vector<double> ends;
  ends.reserve(timeline.actions.size());
  for (const std::vector<TimedAction>& own : timeline.actions)
    ends.push_back(own.back().end + further);
  return ends;
}

}  // namespace shardwright
