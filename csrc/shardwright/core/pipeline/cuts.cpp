#include "shardwright/core/pipeline/cuts.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// A weight, its gradient and Adam's two averages.
constexpr double kCopiesOfTrainedWeight = 4;

void add_cost(StageCost& total, const StageCost& cost, double sign = 1) {
  total.forward += sign * cost.forward;
  total.input_gradient += sign * cost.input_gradient;
  total.weight_gradient += sign * cost.weight_gradient;
  total.activations += sign * cost.activations;
  total.weight_activations += sign * cost.weight_activations;
}

// Its weight gradients cannot be put off, because their inputs are gone again by then.
StageCost cost_if_recomputed(const Segment& segment) {
  const StageCost& cost = segment.cost;
  return {cost.forward, cost.forward + cost.time_of(Work::kBackward), 0, 0, segment.input_bytes, 0};
}

// How many micro-batches a stage holds at once: whole, and for their weight gradients alone.
using InFlight = std::set<std::pair<int, int>>;

std::vector<InFlight> in_flight_by_stage(const Schedule& schedule) {
  std::vector<InFlight> states(schedule.stage_count());
  std::vector<std::pair<int, int>> counts(schedule.stage_count());
  for (const std::vector<Action>& actions : schedule.actions) {
    for (const Action& action : actions) {
      auto& [whole, waiting] = counts[action.stage];
      if (action.work != Work::kWeightGradient) whole += action.work == Work::kForward ? 1 : -1;
      if (action.work == Work::kInputGradient) ++waiting;
      if (action.work == Work::kWeightGradient) --waiting;
      states[action.stage].insert(counts[action.stage]);
    }
  }
  for (InFlight& own : states) {
    const InFlight all = own;
    std::erase_if(own, [&](const auto& state) {
      return std::ranges::any_of(all, [&](const auto& other) {
        return other != state && other.first >= state.first && other.second >= state.second;
      });
    });
  }
  return states;
}

class Cutter {
 public:
  Cutter(const std::vector<Segment>& segments, const Schedule& schedule, double rank_bytes)
      : segments_(segments),
        schedule_(schedule),
        rank_bytes_(rank_bytes),
        in_flight_(in_flight_by_stage(schedule)) {}

  // Its peak is over the limit if even recomputing everything is not enough.
  StageChoice stage(int index, int first, int last) const {
    StageChoice choice{{first, last}, {}, {0, 0, 0, 0, 0, 0}};
    double state_bytes = 0;
    for (int own = first; own < last; ++own) {
      add_cost(choice.cost, segments_[own].cost);
      state_bytes += segments_[own].state_bytes;
    }
    choice.cost.transfer = last < std::ssize(segments_) ? segments_[last].cost.transfer : 0;
    choice.fixed_bytes = state_bytes;
    const auto recompute = [&](int own) {
      add_cost(choice.cost, segments_[own].cost, -1);
      add_cost(choice.cost, cost_if_recomputed(segments_[own]));
      choice.fixed_bytes =
          std::max(choice.fixed_bytes, state_bytes + segments_[own].cost.activations);
      choice.recomputed.push_back(own);
    };
    for (int own = first; own < last; ++own) {
      if (segments_[own].is_recomputed) recompute(own);
    }
    for (int own = first; own < last && peak_of(index, choice) > limit_of(index); ++own) {
      if (segments_[own].may_be_recomputed && !segments_[own].is_recomputed) recompute(own);
    }
    // Taking sums apart again leaves rounding errors, of either sign.
    for (double* sum : {&choice.cost.weight_gradient, &choice.cost.weight_activations})
      *sum = std::max(*sum, 0.0);
    choice.peak_bytes = peak_of(index, choice);
    return choice;
  }

  double seconds_of(int index, int first, int last) const {
    const StageChoice choice = stage(index, first, last);
    if (choice.peak_bytes > limit_of(index)) return kNever;
    return choice.cost.forward + choice.cost.time_of(Work::kBackward);
  }

  double rank_bytes_for(int index, int first, int last) const {
    return stage(index, first, last).peak_bytes * stages_beside(index);
  }

  // The bounds of the stages, from 0 to the segment count, that make the largest `measure` least.
  template <typename Measure>
  std::pair<std::vector<int>, double> balance(const Measure& measure) const {
    const int count = static_cast<int>(segments_.size());
    const int stages = schedule_.stage_count();
    std::vector<std::vector<double>> best(stages + 1, std::vector(count + 1, kNever));
    std::vector<std::vector<int>> first_of(stages + 1, std::vector(count + 1, 0));
    best[0][0] = 0;
    for (int index = 0; index < stages; ++index) {
      for (int last = 1; last <= count; ++last) {
        double& own = best[index + 1][last];
        for (int first = last - 1; first >= 0; --first) {
          if (best[index][first] >= own || !segments_[first].may_begin_stage) continue;
          const double alone = measure(index, first, last);
          // A longer stage would be no better.
          if (alone >= own) break;
          const double worst = std::max(best[index][first], alone);
          if (worst < own) std::tie(own, first_of[index + 1][last]) = std::pair(worst, first);
        }
      }
    }
    std::vector<int> bounds(stages + 1, count);
    for (int index = stages; index > 0; --index) bounds[index - 1] = first_of[index][bounds[index]];
    return {bounds, best[stages][count]};
  }

  std::vector<StageChoice> stages_for(const std::vector<int>& bounds) const {
    std::vector<StageChoice> stages;
    stages.reserve(schedule_.stage_count());
    for (int index = 0; index < schedule_.stage_count(); ++index)
      stages.push_back(stage(index, bounds[index], bounds[index + 1]));
    return stages;
  }

  double makespan_of(const std::vector<int>& bounds) const {
    StageCosts costs;
    for (const StageChoice& choice : stages_for(bounds)) {
      if (choice.peak_bytes > limit_of(static_cast<int>(costs.size()))) return kNever;
      costs.push_back(choice.cost);
    }
    return simulate(schedule_, costs).makespan();
  }

  // Equal stages are not the whole story: a rank may have several, and the ends wait differently.
  void improve(std::vector<int>& bounds) const {
    double best = makespan_of(bounds);
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (size_t cut = 1; cut + 1 < bounds.size(); ++cut) {
        for (const int direction : {-1, 1}) {
          const std::optional<std::vector<int>> moved = with_cut_moved(bounds, cut, direction);
          const double makespan = moved ? makespan_of(*moved) : kNever;
          if (!moved || makespan >= best * (1 - 1e-6)) continue;
          std::tie(best, bounds, has_moved) = std::tuple(makespan, *moved, true);
        }
      }
    }
  }

 private:
  std::optional<std::vector<int>> with_cut_moved(std::vector<int> bounds, size_t cut,
                                                 int direction) const {
    while ((bounds[cut] += direction) > bounds[cut - 1] && bounds[cut] < bounds[cut + 1]) {
      if (segments_[bounds[cut]].may_begin_stage) return bounds;
    }
    return std::nullopt;
  }

  // The stages of a rank share its memory equally.
  double stages_beside(int index) const {
    return static_cast<double>(
        std::ranges::count(schedule_.rank_of_stage, schedule_.rank_of_stage[index]));
  }
  double limit_of(int index) const { return rank_bytes_ / stages_beside(index); }

  double peak_of(int index, const StageChoice& choice) const {
    double peak = 0;
    for (const auto& [whole, waiting] : in_flight_[index]) {
      peak = std::max(peak,
                      whole * choice.cost.activations + waiting * choice.cost.weight_activations);
    }
    return choice.fixed_bytes + peak;
  }

  const std::vector<Segment>& segments_;
  const Schedule& schedule_;
  double rank_bytes_;
  std::vector<InFlight> in_flight_;
};

[[noreturn]] void fail_for_memory(double rank_bytes, double needed_bytes) {
  fail("the model does not fit a memory limit of ", std::fixed, std::setprecision(0), rank_bytes,
       " bytes: even with recomputation, a rank needs about ", std::ceil(needed_bytes),
       ". Use more ranks, a smaller micro-batch, or the schedule 1f1b.");
}

}  // namespace

std::vector<Segment> segments_of(const Graph& graph, const Flow& flow,
                                 const GraphEstimate& estimate, const DeviceSpeed& device,
                                 double state_share) {
  std::vector<Segment> segments;
  for (int index = 0; index < flow.piece_count(); ++index) {
    Segment& segment = segments.emplace_back(Segment{{0, 0, 0, 0, 0, 0}});
    const Range nodes = flow.nodes_between(index, index + 1);
    std::set<int> parameters;
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      add_cost(segment.cost, estimate.nodes[node]);
      for (const int value : graph.nodes[node].operands) {
        if (!graph.values[value].is_parameter || !parameters.insert(value).second) continue;
        segment.state_bytes += estimate.value_bytes[value] * state_share *
                               (graph.values[value].is_trained ? kCopiesOfTrainedWeight : 1);
      }
    }
    // Masks and rotary tables are shared with the other pieces.
    for (const int value : flow.piece(index).inputs) {
      if (value >= 0)
        segment.input_bytes = std::max(segment.input_bytes, estimate.value_bytes[value]);
    }
    segment.may_be_recomputed =
        flow.piece(index).is_block && segment.input_bytes < segment.cost.activations;
    if (index == 0) continue;
    const std::optional<std::vector<Port>> ports = flow.crossing(index);
    segment.may_begin_stage = ports.has_value();
    for (const Port& port : ports.value_or(std::vector<Port>{}))
      segment.cost.transfer +=
          estimate.value_bytes[flow.value_at(port)] / device.sent_bytes_per_second;
  }
  return segments;
}

std::vector<StageChoice> choose_stages(const std::vector<Segment>& segments,
                                       const Schedule& schedule, const std::vector<int>& cuts,
                                       double rank_bytes) {
  const auto places = std::ranges::count_if(segments, &Segment::may_begin_stage);
  if (places < schedule.stage_count()) {
    fail(
        "this model can be cut into at most ", std::max<int64_t>(places, 1), " stages, not ",
        schedule.stage_count(),
        ". Stages are made of modules with parameters, and all calls of one module stay together.");
  }
  const Cutter cutter(segments, schedule, rank_bytes);
  if (!cuts.empty()) {
    std::vector<int> bounds{0};
    bounds.insert(bounds.end(), cuts.begin(), cuts.end());
    bounds.push_back(static_cast<int>(segments.size()));
    double needed = 0;
    for (int index = 0; index < schedule.stage_count(); ++index)
      needed = std::max(needed, cutter.rank_bytes_for(index, bounds[index], bounds[index + 1]));
    if (cutter.makespan_of(bounds) == kNever) fail_for_memory(rank_bytes, needed);
    return cutter.stages_for(bounds);
  }
  auto [bounds, seconds] = cutter.balance(
      [&](int index, int first, int last) { return cutter.seconds_of(index, first, last); });
  if (seconds == kNever) {
    const auto bytes = [&](int index, int first, int last) {
      return cutter.rank_bytes_for(index, first, last);
    };
    fail_for_memory(rank_bytes, cutter.balance(bytes).second);
  }
  cutter.improve(bounds);
  return cutter.stages_for(bounds);
}

}  // namespace shardwright
