// A candidate is how far each rank's forward passes run ahead of its backward passes, and how long
// ranks wait before they fill a gap with a weight gradient that does not fit it. The search tries
// leads that fall evenly along the pipeline, and then changes those of the best one by one.

#include "shardwright/core/schedule/search.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardwright/core/error.h"
#include "shardwright/core/schedule/patterns.h"

namespace shardwright {
namespace {

constexpr double kEndless = std::numeric_limits<double>::infinity();

class ScheduleSearch {
 public:
  ScheduleSearch(const StageCosts& costs, int micro_batch_count, const std::vector<double>& limits,
                 Goal goal)
      : costs_(costs), micro_batch_count_(micro_batch_count), limits_(limits), goal_(goal) {
    int most = micro_batch_count;
    for (size_t rank = 0; rank < costs.size(); ++rank) {
      const double need = std::max(costs[rank].activations, costs[rank].weight_activations);
      if (!(limits[rank] >= need))
        fail("one micro-batch keeps ", need, " on rank ", rank, ", whose limit is ", limits[rank]);
      // A rank cannot be further ahead than the one before it.
      if (need > 0) most = static_cast<int>(std::min<double>(most, limits[rank] / need + 1e-9));
      most_leads_.push_back(most);
    }
  }

  Schedule run() {
    const int last = static_cast<int>(costs_.size()) - 1;
    for (int quarters = 4; quarters <= 12; ++quarters) {
      for (const int base : {1, 2}) {
        std::vector<int> leads;
        for (int rank = 0; rank <= last; ++rank)
          leads.push_back(base + quarters * (last - rank) / 4);
        try_with_any_patience(leads);
      }
    }
    for (int round = 0; round < kMostRounds && change_leads(); ++round)
      try_with_any_patience(std::vector(best_leads_));
    Schedule schedule = alternating_schedule(best_leads_, micro_batch_count_);
    for (int rank = 0; rank <= last; ++rank) {
      schedule.actions[rank].clear();
      for (const TimedAction& timed : best_.actions[rank])
        schedule.actions[rank].push_back(timed.action);
    }
    return schedule;
  }

 private:
  static constexpr int kMostRounds = 4;

  // Raises or lowers the leads of the ranks up to, or from, each rank.
  bool change_leads() {
    bool has_improved = false;
    for (size_t rank = 0; rank < costs_.size(); ++rank) {
      for (const int change : {1, -1}) {
        for (const auto& [first, end] :
             {std::pair(rank, rank + 1), {0, rank + 1}, {rank, costs_.size()}}) {
          std::vector<int> leads = best_leads_;
          for (size_t other = first; other < end; ++other) leads[other] += change;
          has_improved = try_candidate(leads, best_patience_) || has_improved;
        }
      }
    }
    return has_improved;
  }

  void try_with_any_patience(const std::vector<int>& leads) {
    try_candidate(leads, kEndless);
    const double bubble = best_score_.first * best_.bubble_rate(best_score_.first);
    for (int eighths = 0; eighths <= 8; ++eighths) try_candidate(leads, bubble * eighths / 8);
  }

  bool try_candidate(std::vector<int> leads, double patience) {
    for (size_t rank = 0; rank < leads.size(); ++rank) {
      const int most = rank == 0 ? most_leads_[0] : std::min(most_leads_[rank], leads[rank - 1]);
      leads[rank] = std::clamp(leads[rank], 1, most);
    }
    if (leads == best_leads_ && patience == best_patience_) return false;
    Timeline timeline = simulate_filling(alternating_schedule(leads, micro_batch_count_), costs_,
                                         {limits_, patience, goal_ == Goal::kMakespan});
    std::pair score(timeline.makespan(), timeline.longest_span());
    if (goal_ == Goal::kLongestSpan) std::swap(score.first, score.second);
    if (score >= best_score_) return false;
    best_ = std::move(timeline);
    best_score_ = {score.first, score.second};
    best_leads_ = std::move(leads);
    best_patience_ = patience;
    return true;
  }

  const StageCosts& costs_;
  int micro_batch_count_;
  const std::vector<double>& limits_;
  Goal goal_;
  std::vector<int> most_leads_;

  Timeline best_;
  std::pair<double, double> best_score_{kEndless, kEndless};
  std::vector<int> best_leads_;
  double best_patience_ = 0;
};

}  // namespace

Schedule search_schedule(const StageCosts& costs, int micro_batch_count,
                         const std::vector<double>& activation_limits, Goal goal) {
  if (costs.empty() || micro_batch_count < 1 || activation_limits.size() != costs.size())
    fail("a search needs one or more micro-batches, and a cost and a limit for each stage");
  return ScheduleSearch(costs, micro_batch_count, activation_limits, goal).run();
}

}  // namespace shardwright
