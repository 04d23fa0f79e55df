#pragma once

#include "shardwright/core/planner/model.h"
#include "shardwright/core/planner/replica_costs.h"

namespace shardwright {

// The choices that the search enumerates. Cuts and recomputation follow from it.
struct Candidate {
  Arrangement arrangement;
  PlannedModel::SplitRef split;
  int zero_stage = 3;
  int64_t micro_batch = 1;
  int64_t micro_batch_count = 1;
  // Empty without a pipeline, and for the user's own.
  std::string schedule;
  int stage_count = 1;
  bool splits_backward = false;

  // A rank's part of a micro-batch, which under cp may be less than a row.
  double own_rows() const { return static_cast<double>(micro_batch) / arrangement.degrees.cp; }
};

// How well a plan does. One that fits beats any that does not.
struct Score {
  double excess_bytes = 0;
  double seconds = 0;

  auto operator<=>(const Score&) const = default;
};

struct Estimate {
  Candidate candidate;
  PlannedModel::ModulesRef modules;
  bool is_selective = false;
  Staging staging;
  std::vector<int> rank_of_stage;
  // By segment.
  std::vector<bool> is_recomputed;
  // By rank of the pipeline.
  std::vector<Seconds> seconds;
  std::vector<Memory> memory;
  Score score;
  // Whether its gathers and reductions are counted in its own programs, and not as is usual.
  bool is_lowered = false;

  double step_seconds() const { return seconds[0].total(); }
};

// By kind of segment, and by Replay.
using Prices = std::vector<std::array<ReplicaCosts::Priced, 3>>;

// Predicts the time and the memory of one request's candidates. It borrows the model and the
// request.
class Estimator {
 public:
  Estimator(PlannedModel& model, const JobRequest& request) : model_(model), request_(request) {}

  // A candidate's totals, from which any schedule is judged in constant time, a little too kindly.
  struct Sketch {
    double seconds = 0;
    double forward_seconds = 0;
    double weight_seconds = 0;
    double largest_seconds = 0;
    double once_seconds = 0;
    double state_bytes = 0;
    double kept_bytes = 0;
    double peak_bytes = 0;
    // If all that may be is recomputed, selectively and fully: the time added and the memory saved.
    std::array<Price, 2> savings;
  };
  Sketch sketch(const Candidate& candidate);
  Score rough_score(const Sketch& sketch, const Candidate& candidate) const;

  // Fails if the model cannot be cut as asked. A refined estimate may also cut within blocks.
  Estimate estimate(const Candidate& candidate, bool refines);

  // Lowers each rank's program, and prices the gathers and reductions that it really has.
  Estimate lowered(Estimate estimate);

  // Returns the prices for a search of splits that would replace the candidate's.
  Pricing pricing_for(const Candidate& candidate) const;

  // Picks the fastest way that the request allows to split the model's first attention over cp.
  int best_head_ways(const Candidate& candidate) const;

  // How many stages the model's blocks allow.
  int place_count();
  // Whether the model has an encoder, and both of its towers can be cut into so many stages.
  bool can_spread_encoder(int rank_count);

 private:
  // By kind of segment, and by Replay.
  using Works = std::vector<std::array<SegmentWork, 3>>;

  const Profile& profile_of(const Candidate& candidate, const PlannedModel::ModulesRef& modules);
  Prices prices_of(const Candidate& candidate, const Profile& profile, const ReplicaCosts& costs);
  const LongSchedule& schedule_of(const Candidate& candidate);
  Estimate estimate_with(const Candidate& candidate, const PlannedModel::ModulesRef& modules,
                         const std::vector<std::string>& cuts, bool refines);
  Estimate with_blocks_cut(Estimate coarse);
  double tensor_limit() const;
  double action_seconds(const Candidate& candidate) const;

  PlannedModel& model_;
  const JobRequest& request_;
  std::map<std::pair<PlannedModel::SplitRef, PlannedModel::ModulesRef>, Profile> profiles_;
  // By micro-batch, and by how tp, cp and ep lie.
  std::map<std::tuple<const Profile*, int64_t, Reach, std::array<int, 4>>, Works> works_;
  std::map<std::tuple<std::string, int, int, int64_t>, LongSchedule> schedules_;
};

}  // namespace shardwright
