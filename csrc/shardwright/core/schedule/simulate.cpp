#include "shardwright/core/schedule/simulate.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Times that are equal on paper differ in their last bits.
constexpr double kSlack = 1e-9;

class Simulation {
 public:
  Simulation(const Schedule& schedule, const StageCosts& costs, const Filling* filling)
      : schedule_(schedule),
        costs_(costs),
        filling_(filling),
        ends_(schedule.index_count(), -1),
        ranks_(schedule.rank_count()) {
    timeline_.actions.resize(ranks_.size());
    timeline_.peak_activations.resize(ranks_.size());
  }

  Timeline run() && {
    std::vector<int> awake;
    for (int rank = schedule_.rank_count(); rank-- > 0;) awake.push_back(rank);
    while (!awake.empty()) {
      const int rank = awake.back();
      awake.pop_back();
      advance(rank, awake);
    }
    std::string stuck;
    for (int rank = 0; rank < schedule_.rank_count(); ++rank) {
      if (ranks_[rank].next < schedule_.actions[rank].size()) {
        stuck += concatenate("\n  rank ", rank, " cannot start ",
                             to_string(schedule_.actions[rank][ranks_[rank].next]));
      }
      while (!ranks_[rank].weights.empty()) run_weight_gradient(rank);
    }
    if (!stuck.empty()) fail("the schedule would deadlock:", stuck);
    return std::move(timeline_);
  }

 private:
  struct Rank {
    size_t next = 0;
    double now = 0;
    double idle = 0;
    double memory = 0;
    std::deque<Action> weights;
  };

  // When the action's input is on its rank, if that is known yet.
  std::optional<double> arrival_of(const Action& action) const {
    const std::optional<int> source = schedule_.source_of(action);
    if (!source) return 0;
    const double end = ends_[schedule_.index_of({*source, action.work, action.micro_batch})];
    if (end < 0) return std::nullopt;
    const bool stays = schedule_.rank_of_stage[*source] == schedule_.rank_of_stage[action.stage];
    return end + (stays ? 0 : costs_[std::min(*source, action.stage)].transfer);
  }

  void advance(int rank, std::vector<int>& awake) {
    const std::vector<Action>& actions = schedule_.actions[rank];
    for (Rank& state = ranks_[rank]; state.next < actions.size(); ++state.next) {
      Action action = actions[state.next];
      const std::optional<double> arrival = arrival_of(action);
      if (!arrival) return;
      if (filling_ != nullptr) {
        if (action.work == Work::kWeightGradient) continue;
        while (should_fill(rank, action, *arrival)) run_weight_gradient(rank);
        if (action.work != Work::kForward) {
          action.work = Work::kInputGradient;
          state.weights.push_back({action.stage, Work::kWeightGradient, action.micro_batch});
        }
      }
      run_action(rank, action, *arrival);
      if (const std::optional<int> target = schedule_.target_of(action))
        awake.push_back(schedule_.rank_of_stage[*target]);
    }
  }

  bool should_fill(int rank, const Action& action, double arrival) const {
    const Rank& state = ranks_[rank];
    if (state.weights.empty()) return false;
    const double gap = arrival - state.now;
    const double memory = state.memory + costs_[action.stage].memory_change_of(action.work);
    return memory > filling_->activation_limits[rank] * (1 + kSlack) ||
           gap >= costs_[state.weights.front().stage].weight_gradient * (1 - kSlack) ||
           (gap > kSlack * arrival && state.idle + gap > filling_->patience);
  }

  void run_weight_gradient(int rank) {
    run_action(rank, ranks_[rank].weights.front(), 0);
    ranks_[rank].weights.pop_front();
  }

  void run_action(int rank, const Action& action, double arrival) {
    Rank& state = ranks_[rank];
    const double start = std::max(state.now, arrival);
    if (state.next > 0 || (filling_ != nullptr && filling_->counts_start))
      state.idle += start - state.now;
    state.now = ends_[schedule_.index_of(action)] =
        start + costs_[action.stage].time_of(action.work);
    state.memory += costs_[action.stage].memory_change_of(action.work);
    timeline_.actions[rank].push_back({action, start, state.now});
    timeline_.peak_activations[rank] = std::max(timeline_.peak_activations[rank], state.memory);
  }

  const Schedule& schedule_;
  const StageCosts& costs_;
  const Filling* filling_;
  std::vector<double> ends_;
  std::vector<Rank> ranks_;
  Timeline timeline_;
};

void check_costs(const Schedule& schedule, const StageCosts& costs) {
  if (std::ssize(costs) != schedule.stage_count())
    fail("the schedule has ", schedule.stage_count(), " stages, but there are ", costs.size(),
         " costs");
  for (const StageCost& cost : costs) {
    for (const double value : {cost.forward, cost.input_gradient, cost.weight_gradient,
                               cost.transfer, cost.activations, cost.weight_activations}) {
      if (!std::isfinite(value) || value < 0) fail("a stage cannot have the cost ", value);
    }
  }
}

}  // namespace

double StageCost::time_of(Work work) const {
  if (work == Work::kForward) return forward;
  return (work == Work::kWeightGradient ? 0 : input_gradient) +
         (work == Work::kInputGradient ? 0 : weight_gradient);
}

double StageCost::memory_change_of(Work work) const {
  if (work == Work::kForward) return activations;
  if (work == Work::kBackward) return -activations;
  return work == Work::kInputGradient ? weight_activations - activations : -weight_activations;
}

double Timeline::makespan() const {
  double end = 0;
  for (const std::vector<TimedAction>& own : actions) {
    if (!own.empty()) end = std::max(end, own.back().end);
  }
  return end;
}

double Timeline::longest_span() const {
  double longest = 0;
  for (const std::vector<TimedAction>& own : actions) {
    if (!own.empty()) longest = std::max(longest, own.back().end - own.front().start);
  }
  return longest;
}

double Timeline::bubble_rate(double time) const {
  double busiest = 0;
  for (const std::vector<TimedAction>& own : actions) {
    double busy = 0;
    for (const TimedAction& timed : own) busy += timed.end - timed.start;
    busiest = std::max(busiest, busy);
  }
  return time > 0 ? std::max(1 - busiest / time, 0.0) : 0;
}

Timeline simulate(const Schedule& schedule, const StageCosts& costs) {
  check_costs(schedule, costs);
  return Simulation(schedule, costs, nullptr).run();
}

Timeline simulate_filling(const Schedule& schedule, const StageCosts& costs,
                          const Filling& filling) {
  check_costs(schedule, costs);
  return Simulation(schedule, costs, &filling).run();
}

}  // namespace shardwright
