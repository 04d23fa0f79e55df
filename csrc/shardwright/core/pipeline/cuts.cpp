#include "shardwright/core/pipeline/cuts.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// How many micro-batches a stage holds at once: whole, and for their weight gradients alone.
using InFlight = std::vector<std::pair<double, double>>;

// The stages of a rank are taken to share its micro-batches and its memory equally.
std::vector<InFlight> in_flight_by_rank(const Schedule& schedule) {
  std::vector<InFlight> states;
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    const double share =
        1.0 / static_cast<double>(std::ranges::count(schedule.rank_of_stage, rank));
    std::vector<int> most_waiting;
    size_t whole = 0;
    int waiting = 0;
    for (const Action& action : schedule.actions[rank]) {
      if (action.work == Work::kForward) ++whole;
      if (action.work == Work::kBackward || action.work == Work::kInputGradient) --whole;
      if (action.work == Work::kInputGradient) ++waiting;
      if (action.work == Work::kWeightGradient) --waiting;
      if (whole >= most_waiting.size()) most_waiting.resize(whole + 1);
      most_waiting[whole] = std::max(most_waiting[whole], waiting);
    }
    InFlight& own = states.emplace_back();
    for (size_t count = most_waiting.size(); count-- > 0;) {
      if (own.empty() || most_waiting[count] * share > own.back().second)
        own.emplace_back(static_cast<double>(count) * share, most_waiting[count] * share);
    }
  }
  return states;
}

// The last of `first`, ..., `last` for which `holds` is true, or the one before `first`. It looks
// near `first` first, because stages are short.
int last_that_holds(int first, int last, const std::function<bool(int)>& holds) {
  int good = first - 1;
  int step = 1;
  for (; good + step <= last && holds(good + step); step *= 2) good += step;
  for (step /= 2; step > 0; step /= 2) {
    if (good + step <= last && holds(good + step)) good += step;
  }
  return good;
}

class Cutter {
 public:
  // Indices into `places_`, one for each stage and one for the end.
  using Bounds = std::vector<int>;
  using Measure = std::function<double(int stage, int first, int last)>;

  explicit Cutter(const CutRequest& request)
      : request_(request),
        segments_(request.segments),
        schedule_(request.schedule.sample()),
        stage_count_(schedule_.stage_count()),
        in_flight_(in_flight_by_rank(schedule_)),
        stages_of_rank_(schedule_.rank_count()),
        rank_bytes_(request.rank_bytes) {
    for (int stage = 0; stage < stage_count_; ++stage)
      stages_of_rank_[schedule_.rank_of_stage[stage]].push_back(stage);
    double seconds = 0;
    for (int index = 0; index <= std::ssize(segments_); ++index) {
      const bool is_end = index == std::ssize(segments_);
      const bool is_place = request.cuts.empty() ? is_end || segments_[index].may_begin_stage
                                                 : std::ranges::count(request.cuts, index) > 0;
      if (index == 0 || is_end || is_place) {
        places_.push_back(index);
        seconds_before_.push_back(seconds);
      }
      if (!is_end) seconds += segments_[index].plain.cost.both_passes();
    }
    if (last_place() < stage_count_) {
      fail("this model can be cut into at most ", last_place(), " stages, not ", stage_count_,
           ". Stages are made of modules with parameters, and all calls of one module stay "
           "together.");
    }
  }

  Staging choose() {
    rank_bytes_ = kNever;
    Staging ample = fastest();
    if (ample.most_bytes() <= request_.rank_bytes) return ample;
    rank_bytes_ = request_.rank_bytes;
    return fastest();
  }

 private:
  int last_place() const { return static_cast<int>(places_.size()) - 1; }

  StageChoice stage_with(int first, int last, int recomputed_end) const {
    StageChoice choice{{first, last}, recomputed_end, {0, 0, 0, 0, 0, 0}};
    StageCost& total = choice.cost;
    // While a segment runs, those before it have their activations and those after it their
    // gradients.
    double late_before = 0;
    double peak = 0;
    for (int own = first; own < last; ++own) {
      const Segment& segment = segments_[own];
      const Segment::Way& way =
          segment.may_be_recomputed && own < recomputed_end ? segment.recomputed : segment.plain;
      late_before += segment.late_bytes;
      peak = std::max(peak, total.activations + way.peak_bytes - late_before);
      total.forward += way.cost.forward;
      total.input_gradient += way.cost.input_gradient;
      total.weight_gradient += way.cost.weight_gradient;
      total.activations += way.cost.activations;
      total.weight_activations += way.cost.weight_activations;
      choice.state_bytes += segment.state_bytes;
      if (segment.shares_with < first) choice.state_bytes += segment.shared_bytes;
    }
    choice.scratch_bytes = std::max(peak + late_before - total.activations, 0.0);
    total.transfer = last < std::ssize(segments_) ? segments_[last].transfer : 0;
    total.forward += request_.seconds_per_action;
    total.input_gradient += request_.seconds_per_action;
    return choice;
  }

  // As if all of its rank's stages were like this one.
  double rank_bytes_with(int stage, const StageChoice& choice) const {
    const int rank = schedule_.rank_of_stage[stage];
    double peak = 0;
    for (const auto& [whole, waiting] : in_flight_[rank]) {
      peak = std::max(peak,
                      whole * choice.cost.activations + waiting * choice.cost.weight_activations);
    }
    return (choice.state_bytes + peak) * static_cast<double>(stages_of_rank_[rank].size()) +
           choice.scratch_bytes;
  }

  // The first segments are recomputed first: by their turn, the later ones' memory is free.
  StageChoice stage_between(int stage, int first_place, int last_place) const {
    const int first = places_[first_place];
    const int last = places_[last_place];
    const auto is_too_large = [&](int end) {
      return rank_bytes_with(stage, stage_with(first, last, end)) > rank_bytes_;
    };
    if (rank_bytes_ == kNever) return stage_with(first, last, first);
    return stage_with(first, last, last_that_holds(first, last - 1, is_too_large) + 1);
  }

  // The furthest place to which a stage can reach, and still leave one for each later stage.
  int furthest(const Measure& measure, double most, int stage, int first) const {
    return last_that_holds(first + 1, last_place() - (stage_count_ - 1 - stage),
                           [&](int last) { return measure(stage, first, last) <= most; });
  }

  std::optional<Bounds> filled_in_order(const Measure& measure, double most) const {
    Bounds bounds{0};
    for (int stage = 0; stage < stage_count_; ++stage) {
      bounds.push_back(furthest(measure, most, stage, bounds.back()));
      if (bounds[stage + 1] == bounds[stage]) return std::nullopt;
    }
    return bounds.back() == last_place() ? std::optional(bounds) : std::nullopt;
  }

  double largest(const Measure& measure, const Bounds& bounds) const {
    double most = 0;
    for (int stage = 0; stage < stage_count_; ++stage)
      most = std::max(most, measure(stage, bounds[stage], bounds[stage + 1]));
    return most;
  }

  // The bounds that make the largest measure least.
  std::optional<Bounds> balanced(const Measure& measure) const {
    std::optional<Bounds> best = filled_in_order(measure, std::numeric_limits<double>::max());
    if (!best || last_place() == stage_count_ || stage_count_ == 1) return best;
    double enough = largest(measure, *best);
    for (double too_little = 0; enough - too_little > 1e-3 * enough;) {
      const double middle = (too_little + enough) / 2;
      std::optional<Bounds> bounds = filled_in_order(measure, middle);
      if (!bounds) too_little = middle;
      if (!bounds) continue;
      enough = largest(measure, *bounds);
      best = std::move(bounds);
    }
    return best;
  }

  // Filling in order leaves the last stages nearly empty. Within the same largest measure, each
  // stage takes what its rank still lacks of an equal share.
  Bounds evened(const Measure& measure, const Bounds& filled) const {
    const double most = largest(measure, filled);
    Bounds earliest(stage_count_ + 1, last_place());
    for (int stage = stage_count_; stage-- > 0;) {
      const int last = earliest[stage + 1];
      earliest[stage] = last - last_that_holds(1, last - stage, [&](int length) {
                          return measure(stage, last - length, last) <= most;
                        });
    }
    std::vector<double> lacking(stages_of_rank_.size(),
                                seconds_before_.back() / schedule_.rank_count());
    Bounds bounds{0};
    for (int stage = 0; stage < stage_count_; ++stage) {
      const int rank = schedule_.rank_of_stage[stage];
      const int first = bounds.back();
      const auto stages_left =
          stages_of_rank_[rank].end() - std::ranges::find(stages_of_rank_[rank], stage);
      const double goal = seconds_before_[first] + lacking[rank] / static_cast<double>(stages_left);
      int last = std::max(earliest[stage + 1], first + 1);
      const int limit = furthest(measure, most, stage, first);
      if (last > limit) return filled;
      while (last < limit && seconds_before_[last] + seconds_before_[last + 1] < 2 * goal) ++last;
      lacking[rank] -= seconds_before_[last] - seconds_before_[first];
      bounds.push_back(last);
    }
    return bounds;
  }

  // Fills in a rank's stages, with their segments before `recomputed_end` recomputed.
  double rank_peak(int rank, const Bounds& bounds, int recomputed_end,
                   std::vector<StageChoice>& stages) const {
    double state = 0;
    double scratch = 0;
    for (const int stage : stages_of_rank_[rank]) {
      const int first = places_[bounds[stage]];
      const int last = places_[bounds[stage + 1]];
      stages[stage] = stage_with(first, last, std::clamp(recomputed_end, first, last));
      state += stages[stage].state_bytes;
      scratch = std::max(scratch, stages[stage].scratch_bytes);
    }
    double kept = 0;
    double most_kept = 0;
    for (const Action& action : schedule_.actions[rank])
      most_kept =
          std::max(most_kept, kept += stages[action.stage].cost.memory_change_of(action.work));
    return state + most_kept + scratch;
  }

  // Here a rank's stages share its memory as they need to.
  Staging staging_for(const Bounds& bounds) const {
    Staging staging{std::vector<StageChoice>(stage_count_)};
    for (int rank = 0; rank < schedule_.rank_count(); ++rank) {
      std::vector<int> ends{0};
      for (const int stage : stages_of_rank_[rank]) {
        for (int end = places_[bounds[stage]]; end++ < places_[bounds[stage + 1]];)
          ends.push_back(end);
      }
      const int needed = 1 + last_that_holds(0, static_cast<int>(ends.size()) - 2, [&](int index) {
                           return rank_bytes_ < kNever && rank_peak(rank, bounds, ends[index],
                                                                    staging.stages) > rank_bytes_;
                         });
      staging.peak_bytes.push_back(rank_peak(rank, bounds, ends[needed], staging.stages));
    }
    staging.ends = request_.schedule.ends(staging.costs());
    return staging;
  }

  Staging fastest() {
    const Measure seconds = [&](int stage, int first, int last) {
      const StageChoice choice = stage_between(stage, first, last);
      return rank_bytes_with(stage, choice) > rank_bytes_ ? kNever : choice.cost.both_passes();
    };
    if (const std::optional<Bounds> bounds = balanced(seconds))
      return refined(evened(seconds, *bounds));
    const Measure bytes = [&](int stage, int first, int last) {
      return rank_bytes_with(stage, stage_with(places_[first], places_[last], places_[last]));
    };
    return staging_for(evened(bytes, balanced(bytes).value_or(Bounds{})));
  }

  // Equal stages are not the whole story: a rank may have several, and the ends wait differently.
  Staging refined(Bounds bounds) const {
    constexpr size_t kMostSimulatedActions = 3'000'000;
    Staging best = staging_for(bounds);
    size_t tries = request_.refines ? kMostSimulatedActions / schedule_.index_count() : 0;
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (int move = 0; move < 2 * (stage_count_ - 1) && tries > 0; ++move) {
        Bounds moved = bounds;
        const int cut = 1 + move / 2;
        moved[cut] += move % 2 == 0 ? -1 : 1;
        if (moved[cut] == moved[cut - 1] || moved[cut] == moved[cut + 1]) continue;
        --tries;
        Staging other = staging_for(moved);
        if (other.makespan() >= best.makespan() * (1 - 1e-6) ||
            other.most_bytes() > std::max(rank_bytes_, best.most_bytes())) {
          continue;
        }
        std::tie(best, bounds, has_moved) = std::tuple(std::move(other), std::move(moved), true);
      }
    }
    return best;
  }

  const CutRequest& request_;
  const std::vector<Segment>& segments_;
  const Schedule& schedule_;
  int stage_count_;
  std::vector<InFlight> in_flight_;
  std::vector<std::vector<int>> stages_of_rank_;
  // The segments that may begin a stage and then the end, and the time up to each.
  std::vector<int> places_;
  std::vector<double> seconds_before_;
  double rank_bytes_;
};

}  // namespace

StageCosts Staging::costs() const {
  StageCosts all(stages.size());
  std::ranges::transform(stages, all.begin(), &StageChoice::cost);
  return all;
}

double Staging::makespan() const { return std::ranges::max(ends); }
double Staging::most_bytes() const { return std::ranges::max(peak_bytes); }

Staging choose_stages(const CutRequest& request) { return Cutter(request).choose(); }

}  // namespace shardwright
