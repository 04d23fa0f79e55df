#pragma once

#include "shardwright/core/planner/estimate.h"

namespace shardwright {

// Returns the factor by which a candidate's time counts in its score. Of two plans that take the
// same time on paper, the simpler one has fewer ways to be slower.
double caution_for(const Candidate& candidate);

// Turns the prices of segments into each rank's time and memory. It borrows all that it is given.
class Accountant {
 public:
  Accountant(const JobRequest& request, const Profile& profile, const ReplicaCosts& costs,
             const Prices& prices, Replay replay)
      : request_(request), profile_(profile), costs_(costs), prices_(prices), replay_(replay) {}

  std::vector<Segment> segments(const StageModules& modules, const Candidate& candidate) const;
  // Replaces the usual gathers and reductions in a settled estimate's stages with those of each
  // rank's program. The estimate must then be settled again.
  void walk_programs(Estimate& estimate, const Usage& usage, const LongSchedule& schedule);
  // Fills in the time, the memory and the score of an estimate that has its stages.
  void settle(Estimate& estimate, const std::vector<Segment>& segments) const;

 private:
  const ReplicaCosts::Priced& priced(const Profile::Member& member, bool is_recomputed) const {
    return prices_[member.kind][static_cast<size_t>(is_recomputed ? replay_ : Replay::kAsAsked)];
  }
  void add_stage(Estimate& estimate, const std::vector<Segment>& segments, size_t stage,
                 Seconds& once) const;
  // Returns how long all ranks take for it.
  double add_forward_passes(Estimate& estimate) const;
  void split_peak(Memory& memory, double peak_bytes) const;

  const JobRequest& request_;
  const Profile& profile_;
  const ReplicaCosts& costs_;
  const Prices& prices_;
  Replay replay_;
  // By stage, what `walk_programs` has added to a micro-batch.
  std::map<size_t, double> corrections_;
};

}  // namespace shardwright
