#include "shardwright/core/planner/estimate.h"

#include <algorithm>

#include "shardwright/core/error.h"
#include "shardwright/core/planner/accountant.h"
#include "shardwright/core/schedule/patterns.h"

namespace shardwright {
namespace {

// Estimates are rough, and a stage of whole blocks is simpler.
constexpr double kClearlyFaster = 0.98;

std::vector<int> cuts_before(const StageModules& modules, const std::vector<std::string>& paths) {
  std::vector<int> cuts;
  for (const std::string& path : paths) {
    const int cut = modules.flow.module_at(path);
    if (cut <= (cuts.empty() ? 0 : cuts.back()) || cut == modules.flow.module_count()) {
      fail("the cut before '", path,
           "' leaves a stage without parameters. Give cuts in the order in which the model runs.");
    }
    if (!modules.ports[cut]) {
      fail("cannot cut before '", path,
           "': a module is called on both sides of it, or hands a tensor over it other than by "
           "returning it");
    }
    cuts.push_back(cut);
  }
  return cuts;
}

// Balances the encoder over the first stage of each rank, and the rest over the other stages.
std::vector<int> cuts_within_towers(const std::vector<Segment>& segments, int encoder_end,
                                    int rank_count, int stage_count) {
  std::vector<int> cuts;
  const auto cut_tower = [&](int64_t first, int64_t last, int count) {
    const std::vector<Segment> tower(segments.begin() + first, segments.begin() + last);
    const LongSchedule schedule("1f1b", count, count, count);
    const Staging staging =
        choose_stages({.segments = tower, .schedule = schedule, .refines = false});
    for (const StageChoice& stage : staging.stages) {
      if (const int64_t cut = first + stage.segments.begin; cut > 0)
        cuts.push_back(static_cast<int>(cut));
    }
  };
  cut_tower(0, encoder_end, rank_count);
  cut_tower(encoder_end, std::ssize(segments), stage_count - rank_count);
  return cuts;
}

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
      seconds +=
          costs.seconds_of(spreading.effort_of(static_cast<int>(attention - usage.nodes.begin()),
                                               pass, static_cast<double>(candidate.micro_batch)));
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
  return request_.cluster.software.seconds_per_action * (candidate.splits_backward ? 1.25 : 1);
}

int Estimator::place_count() {
  const StageModules& modules = *model_.modules_for(2, {}, request_.cluster);
  return 1 + static_cast<int>(std::ranges::count_if(
                 modules.ports, [](const auto& own) { return own.has_value(); }));
}

bool Estimator::can_spread_encoder(int rank_count) {
  if (!request_.encoder_end || request_.cuts) return false;
  const StageModules& modules = *model_.modules_for(2, {}, request_.cluster);
  const int end = modules.flow.module_at(*request_.encoder_end);
  std::array<int, 2> blocks{};
  for (int index = 0; index < modules.flow.module_count(); ++index) {
    if (modules.flow.stage_module(index).is_block && modules.ports[index])
      ++blocks[index < end ? 0 : 1];
  }
  return std::min(blocks[0], blocks[1]) >= rank_count && modules.ports[end].has_value();
}

const Profile& Estimator::profile_of(const Candidate& candidate,
                                     const PlannedModel::ModulesRef& modules) {
  return profiles_
      .try_emplace({candidate.split, modules}, model_.usage(), *candidate.split, *modules, request_)
      .first->second;
}

Prices Estimator::prices_of(const Candidate& candidate, const Profile& profile,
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
      model_.modules_for(std::min(candidate.arrangement.degrees.pp, 2), {}, request_.cluster));
  const ReplicaCosts costs(request_, candidate.arrangement, candidate.zero_stage,
                           candidate.micro_batch_count, candidate.stage_count);
  const Prices prices = prices_of(candidate, profile, costs);
  Sketch sketch;
  for (size_t index = 0; index < prices.size(); ++index) {
    const Profile::Kind& kind = profile.kinds()[index];
    const Segment::Way& plain = prices[index][0].way;
    const Memory state = costs.state_of(kind);
    sketch.seconds += kind.count * plain.cost.both_passes();
    sketch.forward_seconds += kind.count * plain.cost.forward;
    sketch.weight_seconds += kind.count * plain.cost.weight_gradient;
    sketch.largest_seconds = std::max(sketch.largest_seconds, plain.cost.both_passes());
    sketch.once_seconds += kind.count * costs.once_for(kind, plain.cost).total();
    sketch.state_bytes +=
        kind.count * (state.tensors() - (costs.has_late_gradients() ? state.gradients : 0));
    sketch.kept_bytes += kind.count * plain.cost.activations;
    sketch.peak_bytes = std::max(sketch.peak_bytes, plain.peak_bytes - plain.cost.activations);
    for (size_t replay = 0; replay < 2; ++replay) {
      const StageCost& cost = prices[index][replay + 1].way.cost;
      sketch.savings[replay] = sketch.savings[replay] +
                               Price{kind.count * (cost.both_passes() - plain.cost.both_passes()),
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
  const bool keeps_all =
      !candidate.schedule.empty() && pattern_named(candidate.schedule).keeps_all_activations;
  const double in_flight = keeps_all ? count : std::min(count, lead);
  const double excess = (sketch.state_bytes + in_flight * sketch.kept_bytes) / ranks +
                        sketch.peak_bytes / (ranks > 1 ? 2 : 1) +
                        request_.loss_bytes(candidate.micro_batch_count) - tensor_limit();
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
      candidate.splits_backward && replay.seconds == 0 ? 2 * sketch.weight_seconds : 0;
  const double waiting = std::max((ranks - 1) / ranks * (sketch.seconds - filled) / chunks,
                                  sketch.seconds - filled / 2 - count * busy);
  const double extra_passes =
      request_.frozen_pass_count + (request_.takes_first_pass(candidate.micro_batch_count) ? 1 : 0);
  const double first_pass = extra_passes * sketch.forward_seconds * (1 + (count - 1) / ranks);
  // No recomputation makes room for generating.
  const double excess_between_steps =
      request_.generation_bytes > 0
          ? sketch.state_bytes / ranks + request_.generation_bytes - tensor_limit()
          : 0;
  return {
      std::max(replay.excess_bytes, excess_between_steps) *
          request_.cluster.software.allocator_factor,
      (first_pass + count * busy + waiting + sketch.once_seconds / ranks) * caution_for(candidate)};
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
          candidate.own_rows(),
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

Estimate Estimator::estimate_with(const Candidate& candidate,
                                  const PlannedModel::ModulesRef& modules,
                                  const std::vector<std::string>& cuts, bool refines) {
  const Profile& profile = profile_of(candidate, modules);
  const ReplicaCosts costs(request_, candidate.arrangement, candidate.zero_stage,
                           candidate.micro_batch_count, candidate.stage_count);
  const Prices prices = prices_of(candidate, profile, costs);
  const LongSchedule& schedule = schedule_of(candidate);
  const int ranks = candidate.arrangement.degrees.pp;
  const bool spreads =
      cuts.empty() && ranks > 1 && candidate.stage_count >= 2 * ranks && can_spread_encoder(ranks);
  const auto with = [&](bool is_selective) {
    const Accountant accountant(request_, profile, costs, prices,
                                is_selective ? Replay::kSelective : Replay::kFull);
    const std::vector<Segment> segments = accountant.segments(*modules, candidate);
    const std::vector<int> given =
        spreads ? cuts_within_towers(segments,
                                     modules->flow.module_at(request_.encoder_end.value_or("")),
                                     ranks, candidate.stage_count)
                : cuts_before(*modules, cuts);
    Estimate estimate{candidate, modules, is_selective,
                      choose_stages({segments, schedule, given, tensor_limit(),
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
      candidate, model_.modules_named(parts_of_blocks(calls, coarse.modules->paths), true), {},
      true);
  if (fine.score >= Score{coarse.score.excess_bytes, coarse.score.seconds * kClearlyFaster})
    return coarse;
  // Only the blocks that are cut need to be taken apart.
  std::vector<std::string> cuts;
  for (size_t stage = 1; stage < fine.staging.stages.size(); ++stage)
    cuts.push_back(
        fine.modules->flow.stage_module(static_cast<int>(fine.staging.stages[stage].segments.begin))
            .path);
  return estimate_with(candidate, model_.modules_for(candidate.stage_count, cuts, request_.cluster),
                       cuts, true);
}

Estimate Estimator::estimate(const Candidate& candidate, bool refines) {
  const std::vector<std::string> cuts = request_.cuts.value_or(std::vector<std::string>{});
  if (request_.cuts && std::ssize(cuts) + 1 != candidate.stage_count)
    fail("the schedule has ", candidate.stage_count, " stages, but the cuts make ",
         cuts.size() + 1);
  const PlannedModel::ModulesRef modules =
      request_.stage_modules.empty()
          ? model_.modules_for(candidate.stage_count, cuts, request_.cluster)
          : model_.modules_named(request_.stage_modules, true);
  Estimate coarse = estimate_with(candidate, modules, cuts, refines);
  if (!refines || candidate.stage_count == 1 || request_.cuts) return coarse;
  try {
    return with_blocks_cut(coarse);
  } catch (const Error&) {
    // Something crosses between the parts of a block that no stage could catch.
    return coarse;
  }
}

Estimate Estimator::lowered(Estimate estimate) {
  estimate.is_lowered = true;
  const Candidate& candidate = estimate.candidate;
  if (!request_.is_sharded(candidate.arrangement.degrees)) return estimate;
  const Profile& profile = profile_of(candidate, estimate.modules);
  const ReplicaCosts costs(request_, candidate.arrangement, candidate.zero_stage,
                           candidate.micro_batch_count, candidate.stage_count);
  const Prices prices = prices_of(candidate, profile, costs);
  Accountant accountant(request_, profile, costs, prices,
                        estimate.is_selective ? Replay::kSelective : Replay::kFull);
  accountant.walk_programs(estimate, model_.usage(), schedule_of(candidate));
  accountant.settle(estimate, accountant.segments(*estimate.modules, candidate));
  return estimate;
}

}  // namespace shardwright
