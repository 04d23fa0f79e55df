#include "shardwright/core/planner/estimate.h"

#include <algorithm>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Estimates are rough, and a stage of whole blocks is simpler.
constexpr double kClearlyFaster = 0.98;

double both_passes(const StageCost& cost) { return cost.forward + cost.time_of(Work::kBackward); }

double own_rows(const Candidate& candidate) {
  return static_cast<double>(candidate.micro_batch) / candidate.arrangement.degrees.cp;
}

// Of two plans that take the same time on paper, the simpler one has fewer ways to be slower.
double caution_for(const Candidate& candidate) {
  const Degrees& degrees = candidate.arrangement.degrees;
  const bool is_searched = candidate.split->name == "searched";
  // A pipeline that never fills is all waiting, and ranks that have slept wake slowly.
  const bool never_fills = candidate.micro_batch_count < degrees.pp;
  return 1 + (never_fills ? 0.3 : 0) + (degrees.pp > 1 ? 2e-2 : 0) + (degrees.tp > 1 ? 2e-3 : 0) +
         (is_searched ? 1e-2 : 0) + (degrees.fsdp > 1 ? 1e-3 : 0) + (degrees.cp > 1 ? 1e-2 : 0) +
         // Experts are never chosen quite equally often.
         (degrees.ep > 1 ? 2e-2 : 0) + (puts_off_weights(candidate.schedule) ? 4e-3 : 0) +
         (candidate.stage_count > degrees.pp ? 4e-3 : 0) +
         (candidate.arrangement.order == kUsualOrder ? 0 : 2e-3);
}

std::vector<int> cuts_before(const ModelPieces& pieces, const std::vector<std::string>& paths) {
  std::vector<int> cuts;
  for (const std::string& path : paths) {
    const int cut = pieces.flow.piece_at(path);
    if (cut <= (cuts.empty() ? 0 : cuts.back()) || cut == pieces.flow.piece_count()) {
      fail("the cut before '", path,
           "' leaves a stage without parameters. Give cuts in the order in which the model runs.");
    }
    if (!pieces.ports[cut]) {
      fail("cannot cut before '", path,
           "': a module is called on both sides of it, or hands a tensor over it other than by "
           "returning it");
    }
    cuts.push_back(cut);
  }
  return cuts;
}

// Turns a staging into each rank's time and memory.
class Accountant {
 public:
  using Prices = std::vector<std::array<ReplicaCosts::Priced, 3>>;

  Accountant(const JobRequest& request, const Profile& profile, const ReplicaCosts& costs,
             const Prices& prices, Replay replay)
      : request_(request), profile_(profile), costs_(costs), prices_(prices), replay_(replay) {}

  std::vector<Segment> segments(const ModelPieces& pieces, double rows) const {
    std::vector<Segment> segments;
    for (const Profile::Member& member : profile_.segments()) {
      const Profile::Kind& kind = profile_.kinds()[member.kind];
      const Memory state = costs_.state_of(kind);
      const double late = costs_.has_late_gradients() ? state.gradients : 0;
      const Segment::Way& plain = priced(member, false).way;
      const Segment::Way& recomputed = priced(member, true).way;
      segments.push_back({plain, recomputed, state.tensors() - late, late,
                          costs_.state_of(kind.shared).tensors(), member.shares_with,
                          costs_.transfer_seconds(member.sent_bytes.at(rows)),
                          pieces.ports[segments.size()].has_value(),
                          recomputed.cost.activations < plain.cost.activations});
    }
    return segments;
  }

  void settle(Estimate& estimate, const std::vector<Segment>& segments) const {
    const size_t rank_count = estimate.staging.ends.size();
    estimate.seconds.assign(rank_count, {});
    estimate.memory.assign(rank_count, {});
    estimate.is_recomputed.assign(segments.size(), false);
    std::vector<Seconds> once(rank_count);
    for (size_t stage = 0; stage < estimate.staging.stages.size(); ++stage)
      add_stage(estimate, segments, stage, once[estimate.rank_of_stage[stage]]);

    // Ranks wait for each other before they update.
    double last_sum = 0;
    double longest_update = 0;
    for (size_t rank = 0; rank < rank_count; ++rank) {
      once[rank].optimizer +=
          costs_.agreement_seconds() + request_.cluster.software.seconds_per_step;
      last_sum = std::max(last_sum,
                          estimate.staging.ends[rank] + once[rank].total() - once[rank].optimizer);
      longest_update = std::max(longest_update, once[rank].optimizer);
    }
    const Software& software = request_.cluster.software;
    double most_bytes = 0;
    for (size_t rank = 0; rank < rank_count; ++rank) {
      Seconds& seconds = estimate.seconds[rank];
      seconds.add(once[rank]);
      seconds.bubble = std::max(last_sum + longest_update - seconds.total(), 0.0);
      Memory& memory = estimate.memory[rank];
      split_peak(memory, estimate.staging.peak_bytes[rank]);
      memory.reserved =
          software.reserved_bytes + (software.allocator_factor - 1) * memory.tensors();
      most_bytes = std::max(most_bytes, memory.total());
    }
    estimate.score = {std::max(most_bytes - request_.memory_limit * (1 + 1e-9), 0.0),
                      estimate.step_seconds() * caution_for(estimate.candidate)};
  }

 private:
  const ReplicaCosts::Priced& priced(const Profile::Member& member, bool is_recomputed) const {
    return prices_[member.kind][static_cast<size_t>(is_recomputed ? replay_ : Replay::kAsAsked)];
  }

  void add_stage(Estimate& estimate, const std::vector<Segment>& segments, size_t stage,
                 Seconds& once) const {
    const StageChoice& choice = estimate.staging.stages[stage];
    const int rank = estimate.rank_of_stage[stage];
    const auto count = static_cast<double>(estimate.candidate.micro_batch_count);
    Memory& memory = estimate.memory[rank];
    Seconds own;
    for (int64_t index = choice.segments.begin; index < choice.segments.end; ++index) {
      const Profile::Member& member = profile_.segments()[index];
      const Profile::Kind& kind = profile_.kinds()[member.kind];
      estimate.is_recomputed[index] =
          segments[index].may_be_recomputed && index < choice.recomputed_end;
      const ReplicaCosts::Priced& way = priced(member, estimate.is_recomputed[index]);
      own.add(way.seconds);
      once.add(costs_.once_for(kind, way.way.cost));
      memory.add(costs_.state_of(kind));
      if (member.shares_with < 0 || member.shares_with >= choice.segments.begin) continue;
      once.add(costs_.once_for(kind.shared, way.way.cost));
      memory.add(costs_.state_of(kind.shared));
      // The exchange waits for the first stage's last backward pass.
      const double exchange = costs_.exchange_seconds(kind.shared);
      once.data_parallel += exchange;
      estimate.staging.ends[0] += exchange;
    }
    own.computation += both_passes(choice.cost) - own.total();
    estimate.seconds[rank].add(own, count);
    memory.scratch = std::max(memory.scratch, choice.scratch_bytes);
    memory.activations += choice.cost.activations;
  }

  // Gradients that come late are there at the peak only as far as the activations have gone.
  void split_peak(Memory& memory, double peak_bytes) const {
    const double rest = peak_bytes - memory.weights - memory.optimizer;
    if (costs_.has_late_gradients()) {
      memory.gradients = std::min(memory.gradients, memory.scratch);
      memory.activations = std::min(memory.activations, rest - memory.gradients);
      memory.scratch = rest - memory.gradients - memory.activations;
      return;
    }
    memory.activations = std::max(rest - memory.gradients - memory.scratch, 0.0);
  }

  const JobRequest& request_;
  const Profile& profile_;
  const ReplicaCosts& costs_;
  const Prices& prices_;
  Replay replay_;
};

}  // namespace

int Estimator::best_head_ways(const Candidate& candidate) const {
  if (request_.head_ways > 0) return request_.head_ways;
  Arrangement arrangement = candidate.arrangement;
  const Usage& usage = model_.usage();
  const auto attention = std::ranges::find_if(usage.nodes, [](const Usage::Node& node) {
    return node.derivative.family == Derivative::Family::kAttention;
  });
  const Spreading spreading(usage, candidate.split->trace, arrangement, request_.cluster);
  const ReplicaCosts costs(request_, arrangement, candidate.zero_stage, 1, 1);
  std::optional<std::pair<double, int>> best;
  for (const int64_t ways : divisors_of(arrangement.degrees.cp)) {
    arrangement.head_ways = static_cast<int>(ways);
    const std::string& method = request_.context_method;
    if (!method.empty() && method != arrangement.context().method()) continue;
    double seconds = 0;
    for (const Work pass : {Work::kForward, Work::kInputGradient}) {
      if (attention == usage.nodes.end()) break;
      seconds += costs.seconds_of(spreading.effort_of(
          static_cast<int>(attention - usage.nodes.begin()), pass, own_rows(candidate)));
    }
    if (!best || seconds < best->first) best = {seconds, arrangement.head_ways};
  }
  return best ? best->second : 1;
}

double Estimator::tensor_limit() const {
  const Software& software = request_.cluster.software;
  return (request_.memory_limit - software.reserved_bytes) / software.allocator_factor;
}

double Estimator::action_seconds(const Candidate& candidate) const {
  if (candidate.arrangement.degrees.pp == 1) return 0;
  return request_.cluster.software.seconds_per_action *
         (puts_off_weights(candidate.schedule) ? 1.25 : 1);
}

int Estimator::place_count() {
  const ModelPieces& pieces = *model_.pieces_for(2, {}, request_.cluster);
  return 1 + static_cast<int>(std::ranges::count_if(
                 pieces.ports, [](const auto& own) { return own.has_value(); }));
}

const Profile& Estimator::profile_of(const Candidate& candidate,
                                     const PlannedModel::PiecesRef& pieces) {
  return profiles_
      .try_emplace({candidate.split, pieces}, model_.usage(), *candidate.split, *pieces, request_)
      .first->second;
}

Estimator::Prices Estimator::prices_of(const Candidate& candidate, const Profile& profile,
                                       const ReplicaCosts& costs) {
  const Arrangement& arrangement = candidate.arrangement;
  const Degrees& degrees = arrangement.degrees;
  const int stride = degrees.cp * degrees.ep > 1 ? arrangement.place_of(Axis::kShard).stride : 0;
  Works& works = works_[{&profile,
                         candidate.micro_batch,
                         arrangement.place_of(Axis::kTensor).reach(request_.cluster.network),
                         {degrees.cp, arrangement.head_ways, degrees.ep, stride}}];
  const auto rows = static_cast<double>(candidate.micro_batch);
  for (size_t index = works.size(); index < profile.kinds().size(); ++index) {
    const Profile::Kind& kind = profile.kinds()[index];
    std::array<SegmentWork, 3>& ways = works.emplace_back();
    ways.fill(profile.work_of(kind.first_segment, Replay::kAsAsked, rows, arrangement));
    for (const Replay replay : {Replay::kSelective, Replay::kFull}) {
      if (kind.may_be_recomputed && request_.is_selective != (replay == Replay::kFull))
        ways[static_cast<size_t>(replay)] =
            profile.work_of(kind.first_segment, replay, rows, arrangement);
    }
  }
  const Profile::Kind& usual =
      *std::ranges::max_element(profile.kinds(), {}, &Profile::Kind::count);
  Prices prices(works.size());
  for (size_t kind = 0; kind < works.size(); ++kind) {
    for (size_t way = 0; way < 3; ++way)
      prices[kind][way] = costs.price(works[kind][way], profile.kinds()[kind], usual);
  }
  return prices;
}

Estimator::Sketch Estimator::sketch(const Candidate& candidate) {
  const Profile& profile = profile_of(
      candidate,
      model_.pieces_for(std::min(candidate.arrangement.degrees.pp, 2), {}, request_.cluster));
  const ReplicaCosts costs(request_, candidate.arrangement, candidate.zero_stage,
                           candidate.micro_batch_count, candidate.stage_count);
  const Prices prices = prices_of(candidate, profile, costs);
  Sketch sketch;
  for (size_t index = 0; index < prices.size(); ++index) {
    const Profile::Kind& kind = profile.kinds()[index];
    const Segment::Way& plain = prices[index][0].way;
    const Memory state = costs.state_of(kind);
    sketch.seconds += kind.count * both_passes(plain.cost);
    sketch.weight_seconds += kind.count * plain.cost.weight_gradient;
    sketch.largest_seconds = std::max(sketch.largest_seconds, both_passes(plain.cost));
    sketch.once_seconds += kind.count * costs.once_for(kind, plain.cost).total();
    sketch.state_bytes +=
        kind.count * (state.tensors() - (costs.has_late_gradients() ? state.gradients : 0));
    sketch.kept_bytes += kind.count * plain.cost.activations;
    sketch.peak_bytes = std::max(sketch.peak_bytes, plain.peak_bytes - plain.cost.activations);
    for (size_t replay = 0; replay < 2; ++replay) {
      const StageCost& cost = prices[index][replay + 1].way.cost;
      sketch.savings[replay] =
          sketch.savings[replay] + Price{kind.count * (both_passes(cost) - both_passes(plain.cost)),
                                         kind.count * (plain.cost.activations - cost.activations)};
    }
  }
  return sketch;
}

Score Estimator::rough_score(const Sketch& sketch, const Candidate& candidate) const {
  const double ranks = candidate.arrangement.degrees.pp;
  const double chunks = candidate.stage_count / ranks;
  const auto count = static_cast<double>(candidate.micro_batch_count);
  const double lead = candidate.schedule == "interleaved" ? ranks + (ranks - 1) / chunks : ranks;
  const double in_flight = candidate.schedule == "gpipe" ? count : std::min(count, lead);
  const double excess = (sketch.state_bytes + in_flight * sketch.kept_bytes) / ranks +
                        sketch.peak_bytes / (ranks > 1 ? 2 : 1) - tensor_limit();
  Score replay{std::max(excess, 0.0), 0};
  for (const Price& saving : sketch.savings) {
    const double saved = in_flight * saving.bytes / ranks;
    if (excess > 0 && saved > 0)
      replay = std::min(
          replay, {std::max(excess - saved, 0.0), saving.seconds * std::min(excess / saved, 1.0)});
  }
  const double busy = std::max((sketch.seconds + replay.seconds) / ranks, sketch.largest_seconds) +
                      2 * chunks * action_seconds(candidate);
  const double filled =
      puts_off_weights(candidate.schedule) && replay.seconds == 0 ? 2 * sketch.weight_seconds : 0;
  const double waiting = std::max((ranks - 1) / ranks * (sketch.seconds - filled) / chunks,
                                  sketch.seconds - filled / 2 - count * busy);
  return {replay.excess_bytes * request_.cluster.software.allocator_factor,
          (count * busy + waiting + sketch.once_seconds / ranks) * caution_for(candidate)};
}

Pricing Estimator::pricing_for(const Candidate& candidate) const {
  const ReplicaCosts costs(request_, candidate.arrangement, candidate.zero_stage,
                           candidate.micro_batch_count, candidate.stage_count);
  const Graph& graph = model_.usage().graph;
  // So many that no latency counts.
  constexpr double kBytes = 1e12;
  const double elements =
      kBytes / (graph.parameter_count() > 0 ? graph.values[0].type.element_size : 1);
  const Weights weights{1, elements, kBytes, elements, kBytes};
  const auto count = static_cast<double>(candidate.micro_batch_count);
  const double ranks = candidate.arrangement.degrees.pp;
  const double seconds =
      costs.once_for(weights, {0, 0, 0}).total() +
      count * costs.price({}, {.own = weights}, {.own = weights}).seconds.total();
  return {request_.cluster,
          candidate.arrangement.place_of(Axis::kTensor),
          own_rows(candidate),
          count,
          costs.state_of(weights).tensors() / kBytes,
          std::min(count, ranks),
          seconds / kBytes};
}

const LongSchedule& Estimator::schedule_of(const Candidate& candidate) {
  const int ranks = candidate.arrangement.degrees.pp;
  const std::tuple key(candidate.schedule, ranks, candidate.stage_count,
                       candidate.micro_batch_count);
  if (const auto known = schedules_.find(key); known != schedules_.end()) return known->second;
  if (request_.own_schedule && ranks > 1)
    return schedules_.try_emplace(key, *request_.own_schedule).first->second;
  return schedules_
      .try_emplace(key, ranks == 1 ? "1f1b" : candidate.schedule, ranks, candidate.stage_count,
                   candidate.micro_batch_count)
      .first->second;
}

Estimate Estimator::estimate_with(const Candidate& candidate, const PlannedModel::PiecesRef& pieces,
                                  const std::vector<std::string>& cuts, bool refines) {
  const Profile& profile = profile_of(candidate, pieces);
  const ReplicaCosts costs(request_, candidate.arrangement, candidate.zero_stage,
                           candidate.micro_batch_count, candidate.stage_count);
  const Prices prices = prices_of(candidate, profile, costs);
  const LongSchedule& schedule = schedule_of(candidate);
  const auto with = [&](bool is_selective) {
    const Accountant accountant(request_, profile, costs, prices,
                                is_selective ? Replay::kSelective : Replay::kFull);
    const std::vector<Segment> segments = accountant.segments(*pieces, own_rows(candidate));
    Estimate estimate{candidate, pieces, is_selective,
                      choose_stages({segments, schedule, cuts_before(*pieces, cuts), tensor_limit(),
                                     action_seconds(candidate), refines}),
                      schedule.sample().rank_of_stage};
    accountant.settle(estimate, segments);
    return estimate;
  };
  Estimate best = with(request_.is_selective.value_or(false));
  if (request_.is_selective || best.score.excess_bytes > 0 ||
      std::ranges::count(best.is_recomputed, true) == 0)
    return best;
  Estimate selective = with(true);
  return selective.score < best.score ? selective : best;
}

// A block that is cut cannot be recomputed as one, so this helps only where memory is ample.
Estimate Estimator::with_blocks_cut(Estimate coarse) {
  const ModuleCalls& calls = model_.usage().calls;
  if (!request_.recomputed.empty() || std::ranges::any_of(calls, &ModuleCall::is_checkpointed))
    return coarse;
  const Candidate& candidate = coarse.candidate;
  const Estimate fine = estimate_with(
      candidate, model_.pieces_named(parts_of_blocks(calls, coarse.pieces->paths), true), {}, true);
  if (fine.score >= Score{coarse.score.excess_bytes, coarse.score.seconds * kClearlyFaster})
    return coarse;
  // Only the blocks that are cut need to be taken apart.
  std::vector<std::string> cuts;
  for (size_t stage = 1; stage < fine.staging.stages.size(); ++stage)
    cuts.push_back(
        fine.pieces->flow.piece(static_cast<int>(fine.staging.stages[stage].segments.begin)).path);
  return estimate_with(candidate, model_.pieces_for(candidate.stage_count, cuts, request_.cluster),
                       cuts, true);
}

Estimate Estimator::estimate(const Candidate& candidate, bool refines) {
  const std::vector<std::string> cuts = request_.cuts.value_or(std::vector<std::string>{});
  if (request_.cuts && std::ssize(cuts) + 1 != candidate.stage_count)
    fail("the schedule has ", candidate.stage_count, " stages, but the cuts make ",
         cuts.size() + 1);
  const PlannedModel::PiecesRef pieces =
      request_.pieces.empty() ? model_.pieces_for(candidate.stage_count, cuts, request_.cluster)
                              : model_.pieces_named(request_.pieces, true);
  Estimate coarse = estimate_with(candidate, pieces, cuts, refines);
  if (!refines || candidate.stage_count == 1 || request_.cuts) return coarse;
  try {
    return with_blocks_cut(coarse);
  } catch (const Error&) {
    // Something crosses between the parts of a block that no stage could catch.
    return coarse;
  }
}

}  // namespace shardwright
