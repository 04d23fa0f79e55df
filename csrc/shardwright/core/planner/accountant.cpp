#include "shardwright/core/planner/accountant.h"

#include <algorithm>

#include "shardwright/core/planner/outline.h"
#include "shardwright/core/sharding/fusion.h"
#include "shardwright/core/step/transfers.h"

namespace shardwright {

namespace {

// Corrects a peak for the moments at which unsharded gradients take their memory.
void time_whole_gradients(Memory& memory, const Candidate& candidate, double micro_batch_bytes) {
  const Degrees& degrees = candidate.arrangement.degrees;
  // Several replicas have lasting buffers for their sums besides.
  const double passing = memory.gradients / (degrees.replica_count() > 1 ? 2 : 1);
  // If all micro-batches are in flight at once, gradients come only as the first one's leave.
  const auto count = static_cast<double>(candidate.micro_batch_count);
  if (count > 1 && memory.activations > (count - 0.5) * micro_batch_bytes)
    memory.gradients -= std::min(passing, micro_batch_bytes);
  // The ranks of a lone replica's cp copy their gradients into a bucket, when activations are gone.
  if (degrees.cp > 1 && degrees.replica_count() == 1) {
    const double bucket = std::min(passing, static_cast<double>(kBucketBytes));
    memory.scratch = std::max(memory.scratch, bucket - memory.activations);
  }
}

}  // namespace

double caution_for(const Candidate& candidate) {
  const Degrees& degrees = candidate.arrangement.degrees;
  const bool is_searched = candidate.split->name == "searched";
  // A pipeline that never fills is all waiting, and ranks that have slept wake slowly.
  const bool never_fills = candidate.micro_batch_count < degrees.pp;
  return 1 + (never_fills ? 0.3 : 0) + (degrees.pp > 1 ? 2e-2 : 0) + (degrees.tp > 1 ? 2e-3 : 0) +
         (is_searched ? 1e-2 : 0) + (degrees.fsdp > 1 ? 1e-3 : 0) + (degrees.cp > 1 ? 1e-2 : 0) +
         // Experts are never chosen quite equally often.
         (degrees.ep > 1 ? 2e-2 : 0) + (candidate.splits_backward ? 4e-3 : 0) +
         (candidate.stage_count > degrees.pp ? 4e-3 : 0) +
         (candidate.arrangement.order == kUsualOrder ? 0 : 2e-3);
}

std::vector<Segment> Accountant::segments(const StageModules& modules,
                                          const Candidate& candidate) const {
  std::vector<Segment> segments;
  for (const Profile::Member& member : profile_.segments()) {
    const Profile::Kind& kind = profile_.kinds()[member.kind];
    const Memory state = costs_.state_of(kind);
    const double late = costs_.has_late_gradients() ? state.gradients : 0;
    const Segment::Way& plain = priced(member, false).way;
    const Segment::Way& recomputed = priced(member, true).way;
    segments.push_back({plain, recomputed, state.tensors() - late, late,
                        costs_.state_of(kind.shared).tensors(), member.shares_with,
                        costs_.transfer_seconds(member.sent_bytes.at(candidate.own_rows())),
                        modules.ports[segments.size()].has_value(),
                        recomputed.cost.activations < plain.cost.activations});
  }
  segments.back().state_bytes += request_.loss_bytes(candidate.micro_batch_count);
  return segments;
}

void Accountant::walk_programs(Estimate& estimate, const Usage& usage,
                               const LongSchedule& schedule) {
  std::vector<StageChoice>& stages = estimate.staging.stages;
  const auto correct = [&](size_t stage, const StageCost& traffic, double times) {
    stages[stage].cost.forward += times * traffic.forward;
    stages[stage].cost.input_gradient += times * traffic.input_gradient;
    corrections_[stage] += times * traffic.both_passes();
  };
  const Flow& flow = estimate.modules->flow;
  const std::vector<Instructions> orders =
      order_transfers(schedule.sample(), estimate.staging.costs());
  Holdings holdings{.by_stage = std::vector<std::set<int>>(stages.size())};
  // By parameter, the longest passes that read it. Its collectives run beside those.
  std::map<int, StageCost> beside;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const Range segments = stages[stage].segments;
    for (auto index = static_cast<int>(segments.begin); index < segments.end; ++index) {
      const Profile::Member& member = profile_.segments()[index];
      const ReplicaCosts::Priced& usual = priced(member, estimate.is_recomputed[index]);
      correct(stage, usual.traffic, -1);
      holdings.sites.emplace_back(flow.module_count() > 0 ? flow.stage_module(index).path : "",
                                  member.parameters);
      for (const int parameter : member.parameters) {
        holdings.by_stage[stage].insert(parameter);
        StageCost& longest = beside.try_emplace(parameter, usual.work).first->second;
        if (usual.work.both_passes() > longest.both_passes()) longest = usual.work;
      }
    }
  }
  for (int place = 0; place < std::ssize(orders); ++place) {
    const PlaceOutline outline = outline_of(usage, estimate, holdings, place);
    const StepProgram program = lower_step(schedule.sample(), orders[place], outline.step);
    for (const auto& [key, counts] : count_unit_traffic(program, outline.step)) {
      const std::vector<int>& parameters = outline.units[key.second];
      correct(key.first,
              costs_.traffic_of(profile_.weights_of(parameters), counts, beside.at(parameters[0])),
              1);
    }
  }
  estimate.staging.ends = schedule.ends(estimate.staging.costs());
}

void Accountant::settle(Estimate& estimate, const std::vector<Segment>& segments) const {
  const size_t rank_count = estimate.staging.ends.size();
  estimate.seconds.assign(rank_count, {});
  estimate.memory.assign(rank_count, {});
  estimate.is_recomputed.assign(segments.size(), false);
  std::vector<Seconds> once(rank_count);
  for (size_t stage = 0; stage < estimate.staging.stages.size(); ++stage)
    add_stage(estimate, segments, stage, once[estimate.rank_of_stage[stage]]);

  const double first_pass = add_forward_passes(estimate);

  // Ranks wait for each other before they update.
  double last_sum = 0;
  double longest_update = 0;
  for (size_t rank = 0; rank < rank_count; ++rank) {
    once[rank].optimizer += costs_.agreement_seconds() + request_.cluster.software.seconds_per_step;
    last_sum =
        std::max(last_sum, estimate.staging.ends[rank] + once[rank].total() - once[rank].optimizer);
    longest_update = std::max(longest_update, once[rank].optimizer);
  }
  const Software& software = request_.cluster.software;
  double most_bytes = 0;
  for (size_t rank = 0; rank < rank_count; ++rank) {
    Seconds& seconds = estimate.seconds[rank];
    seconds.add(once[rank]);
    seconds.bubble = std::max(first_pass + last_sum + longest_update - seconds.total(), 0.0);
    Memory& memory = estimate.memory[rank];
    const double micro_batch_bytes = memory.activations;
    split_peak(memory, estimate.staging.peak_bytes[rank]);
    if (!request_.is_sharded(estimate.candidate.arrangement.degrees))
      time_whole_gradients(memory, estimate.candidate, micro_batch_bytes);
    const double free_between_steps =
        memory.activations + memory.scratch + (costs_.has_late_gradients() ? memory.gradients : 0);
    memory.generation = std::max(request_.generation_bytes - free_between_steps, 0.0);
    memory.reserved = software.reserved_bytes + (software.allocator_factor - 1) * memory.tensors();
    most_bytes = std::max(most_bytes, memory.total());
  }
  estimate.score = {std::max(most_bytes - request_.memory_limit * (1 + 1e-9), 0.0),
                    estimate.step_seconds() * caution_for(estimate.candidate)};
}

void Accountant::add_stage(Estimate& estimate, const std::vector<Segment>& segments, size_t stage,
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
  if (corrections_.contains(stage)) own.data_parallel += corrections_.at(stage);
  own.computation += choice.cost.both_passes() - own.total();
  estimate.seconds[rank].add(own, count);
  memory.scratch = std::max(memory.scratch, choice.scratch_bytes);
  memory.activations += choice.cost.activations;
}

double Accountant::add_forward_passes(Estimate& estimate) const {
  const int64_t count = estimate.candidate.micro_batch_count;
  const double own_count = request_.takes_first_pass(count) ? 1 : 0;
  // The first micro-batch goes through all stages, and the others follow at the busiest rank's
  // pace.
  double through_all = 0;
  std::vector<double> busy(estimate.seconds.size());
  for (size_t stage = 0; stage < estimate.staging.stages.size(); ++stage) {
    const StageCost& cost = estimate.staging.stages[stage].cost;
    through_all += cost.forward + cost.transfer;
    busy[estimate.rank_of_stage[stage]] += cost.forward;
  }
  for (size_t rank = 0; rank < busy.size(); ++rank) {
    const double pass = static_cast<double>(count) * busy[rank];
    estimate.seconds[rank].first_pass = own_count * pass;
    estimate.seconds[rank].frozen_models = request_.frozen_pass_count * pass;
  }
  const double exchange = own_count * costs_.loss_exchange_seconds(request_.loss_bytes(count));
  estimate.seconds[estimate.rank_of_stage.back()].first_pass += exchange;
  return (own_count + request_.frozen_pass_count) *
             (through_all + static_cast<double>(count - 1) * std::ranges::max(busy)) +
         exchange;
}

// Gradients that come late are there at the peak only as far as the activations have gone.
void Accountant::split_peak(Memory& memory, double peak_bytes) const {
  const double rest = peak_bytes - memory.weights - memory.optimizer - memory.frozen_models;
  if (costs_.has_late_gradients()) {
    memory.gradients = std::min(memory.gradients, memory.scratch);
    memory.activations = std::min(memory.activations, rest - memory.gradients);
    memory.scratch = rest - memory.gradients - memory.activations;
    return;
  }
  memory.activations = std::max(rest - memory.gradients - memory.scratch, 0.0);
}

}  // namespace shardwright
