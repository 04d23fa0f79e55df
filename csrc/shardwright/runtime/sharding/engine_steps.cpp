// A step of sharded parameters: following its program, and bringing it to its end.

#include "shardwright/runtime/comm/agreement.h"
#include "shardwright/runtime/parallel/accumulation.h"
#include "shardwright/runtime/sharding/engine.h"

namespace shardwright {
namespace {

// What a rank says of each unit when a step begins.
enum UnitFlag : uint8_t {
  kHasChanged = 1,
  kHoldsGradientBack = 2,
  kHasEarlierGradient = 4,
  // It has been deleted, or the user holds it gathered.
  kCannotBePlanned = 8,
};

// And when it ends.
enum UnitRest : uint8_t { kNeedsReducing = 1, kNeedsSumming = 2 };

}  // namespace

std::vector<at::Tensor> ShardingEngine::foreign_leaves(const at::Tensor& loss) const {
  std::vector<const torch::autograd::Node*> accumulators;
  for_each_unit([&](int /*index*/, const Unit& unit) { unit.add_accumulators_to(accumulators); });
  return leaves_besides(accumulators, loss);
}

Flags ShardingEngine::opening_flags() {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  TORCH_CHECK(phase_ == Phase::kOutsideStep, "forward_backward is already running on this model");
  Flags flags(entries_.size(), kCannotBePlanned);
  for_each_unit([&](int index, Unit& unit) {
    unit.catch_up();
    flags[index] = held_.empty() ? uint8_t{0} : uint8_t{kCannotBePlanned};
    if (unit.options().stays_gathered && unit.needs_gather()) flags[index] |= kHasChanged;
    if (!unit.is_trained() || !delivers(unit)) flags[index] |= kHoldsGradientBack;
    if (unit.has_whole_gradient()) flags[index] |= kHasEarlierGradient;
  });
  return flags;
}

void ShardingEngine::begin_step(const Step& step, StepOutline& outline) {
  using Reduction = UnitPolicy::Reduction;
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  policies_.assign(entries_.size(), {Reduction::kNone});
  for_each_unit([&](int index, Unit& unit) {
    const uint8_t flags = step.flags.at(index);
    UnitPolicy& policy = policies_[index];
    policy = {unit.options().keeps_whole_gradients ? Reduction::kOnce : Reduction::kEachMicroBatch,
              unit.options().stays_gathered, (flags & kHasChanged) != 0};
    if (policy.has_changed) unit.mark_stale();
    if (!unit.is_shared())
      policy.reduction = unit.has_replicas() ? Reduction::kOnce : Reduction::kAfterStep;
    // An earlier step's gradient joins only once this step is known to have succeeded.
    if ((flags & kHasEarlierGradient) != 0 || accumulation_steps_ > 1)
      policy.reduction = Reduction::kAfterStep;
    if ((flags & kHoldsGradientBack) != 0) policy.reduction = Reduction::kNone;
    unit.set_gradient_aside();
  });
  const auto is_plannable = [&](const std::vector<UnitList>& visits) {
    return std::ranges::all_of(visits | std::views::join, [&](int unit) {
      return (step.flags.at(unit) & kCannotBePlanned) == 0;
    });
  };
  if (step.paths != nullptr && std::ranges::all_of(*step.paths, [&](const auto& entry) {
        return is_plannable(entry.second.forward) && is_plannable(entry.second.backward);
      })) {
    leave_program_ = step.leave_program;
    outline.paths = *step.paths;
    outline.units = policies_;
  }
  phase_ = Phase::kEarlyMicroBatches;
  replicas_run_apart_ = step.replicas_run_apart && !mesh_.replica_parts_in(data_parts_).empty();
  update_guard();
}

void ShardingEngine::begin_pass(const Instruction& instruction) {
  const std::scoped_lock lock(mutex_);
  running_ = &instruction;
  next_visit_ = 0;
  path_ = {};
}

// An offloaded shard waits for the step's end, since the host would have to wait for its download.
void ShardingEngine::start_replica_sum_early(int index) {
  const std::shared_ptr<Unit> unit = unit_at(index);
  if (unit->has_replicas() && !unit->has_replica_sum() && !unit->options().offloads)
    unit->start_replica_sum();
}

void ShardingEngine::make_visit(const Instruction& instruction, size_t position) {
  const Visit& visit = (*instruction.visits)[position];
  for (const int index : visit.freed) planned_.erase(index);
  release_besides(units_in_use());
  // The last reduction has had a whole site's time, and its buffers serve the next.
  if (!visit.reduced.empty()) finish_reductions();
  for (const int index : visit.gathered) {
    planned_.insert(index);
    start_gather(index);
  }
  // Those that an earlier visit has completed come before the first that this one completes.
  const auto& completed = instruction.completed;
  const auto first = std::ranges::find_first_of(completed, visit.reduced);
  for (auto earlier = completed.begin(); first != completed.end() && earlier != first; ++earlier)
    start_replica_sum_early(*earlier);
  for (const int index : visit.reduced) start_reduce(index);
}

bool ShardingEngine::follow_program(const Units& in_use) {
  const Visits none;
  const Visits& visits = running_ != nullptr && running_->visits ? *running_->visits : none;
  const auto is_needed = [&](const Visit& visit) {
    return std::ranges::equal(visit.needed, in_use);
  };
  // A replica that skips a module still takes part in its gather.
  if (!in_use.empty() && (next_visit_ == 0 || !is_needed(visits[next_visit_ - 1]))) {
    const auto rest = std::span(visits).subspan(next_visit_);
    const auto found = std::ranges::find_if(rest, is_needed);
    for (auto visit = rest.begin(); found != rest.end() && visit <= found; ++visit, ++next_visit_)
      make_visit(*running_, next_visit_);
  }
  return std::ranges::none_of(in_use, [&](int index) { return unit_at(index)->needs_gather(); });
}

void ShardingEngine::run_rest_of(const Instruction& instruction) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  if (!instruction.visits) return;
  const size_t first = &instruction == running_ ? next_visit_ : 0;
  for (size_t position = first; position < instruction.visits->size(); ++position)
    make_visit(instruction, position);
  for (const int index : instruction.completed) start_replica_sum_early(index);
}

PassPath ShardingEngine::end_pass() {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  forget_running_calls();
  if (leave_program_) run_rest_of(*running_);
  // Other groups of replicas make these sums, even if this one has left the program.
  for (const int index : running_->completed) start_replica_sum_early(index);
  running_ = nullptr;
  Units kept;
  for (const int index : path_.visits | std::views::join) {
    if (entries_[index].awaits_backward || entries_[index].is_pinned) kept.insert(index);
  }
  path_.kept.assign(kept.begin(), kept.end());
  return std::move(path_);
}

void ShardingEngine::stop_following() {
  const std::scoped_lock lock(mutex_);
  leave_program_ = nullptr;
  planned_.clear();
}

void ShardingEngine::wait_for_replicas() {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  if (!leave_program_) meet(Arrival::kInStep);
}

void ShardingEngine::scale_gradients(const at::Tensor& factor) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  GradientFactor shared(factor);
  for_each_unit([&](int /*index*/, Unit& unit) { unit.scale_gradients(shared); });
}

void ShardingEngine::before_last_backward() {
  const std::scoped_lock lock(mutex_);
  phase_ = Phase::kLastMicroBatch;
}

std::vector<at::Tensor> ShardingEngine::parameters_with_gradients() const {
  std::vector<at::Tensor> shards;
  for_each_unit([&](int /*index*/, const Unit& unit) {
    if (delivers(unit)) unit.add_used_shards_to(shards);
  });
  return shards;
}

// There is a flag for each parameter that has been used, and each unit's UnitRest. Then come the
// count of forward passes and its complement, which overlap if groups of replicas have counted
// differently.
Flags ShardingEngine::closing_flags(bool /*has_stopped*/) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  finish_reductions();
  // A replica that skipped a unit has not waited for it, and the optimizer may write to its buffer.
  for_each_unit([](int /*index*/, Unit& unit) { unit.finish_gather(); });
  Flags flags(parameter_count_ + entries_.size());
  for_each_unit([&](int index, const Unit& unit) {
    unit.write_usage(std::span(flags).subspan(entries_[index].first_parameter, unit.size()));
    flags[parameter_count_ + index] =
        (unit.has_unreduced_gradient() ? unsigned{kNeedsReducing} : 0U) |
        (unit.has_unsummed_gradient() ? unsigned{kNeedsSumming} : 0U);
  });
  flags.insert(flags.end(), {forward_passes_, static_cast<uint8_t>(~forward_passes_)});
  return flags;
}

void ShardingEngine::finish_step(const Flags& joined) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  const bool was_step = phase_ != Phase::kOutsideStep;
  forward_passes_ = 0;
  if ((joined.end()[-1] & joined.end()[-2]) != 0)
    fail_to_reconcile(Arrival::kAfterBackward, data_ranks_);
  end_step();
  const auto usage_of = [&](int index, const Unit& unit) {
    return std::span(joined).subspan(entries_[index].first_parameter, unit.size());
  };
  const auto has_any = [](std::span<const uint8_t> flags) {
    return std::ranges::count(flags, 0) < std::ssize(flags);
  };
  std::vector<std::pair<int, Unit*>> finished;
  for_each_unit([&](int index, Unit& unit) {
    unit.take_gradient_back();
    if (!delivers(unit)) return;
    if (!has_any(usage_of(index, unit))) return unit.drop_gradients();
    finished.emplace_back(index, &unit);
    if ((joined[parameter_count_ + index] & kNeedsReducing) == 0) return;
    // One at a time, so that their buffers for receiving do not add up.
    finish_reductions();
    start_reduce(index);
  });
  finish_reductions();
  for (const auto& [index, unit] : finished) {
    if (!unit->has_replica_sum() || joined[parameter_count_ + index] != 0)
      unit->start_replica_sum();
  }
  if (was_step || has_any(std::span(joined).first(parameter_count_))) ++passes_;
  try {
    // A step has weighted its replicas itself.
    for (const auto& [index, unit] : finished)
      unit->deliver(usage_of(index, *unit), was_step ? 1 : unit->divisor);
  } catch (...) {
    // A hook has raised, and what is left must not join the next pass's gradients.
    for (const auto& [index, unit] : finished) unit->drop_gradients();
    throw;
  }
}

void ShardingEngine::forget_iteration(const std::vector<std::shared_ptr<Unit>>& units) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  TORCH_CHECK(phase_ == Phase::kOutsideStep, "forward_backward is running on this model");
  if (is_in_backward_) for_each_unit([](int /*index*/, Unit& unit) { unit.drop_gradients(); });
  forget_running_calls();
  with_gradient_.clear();
  forward_passes_ = 0;
  for (const std::shared_ptr<Unit>& unit : units) {
    unit->drop_gradients();
    Entry& entry = entries_[index_of_.at(unit.get())];
    entry.awaits_backward = entry.is_pinned = false;
  }
  release_besides(units_in_use());
}

void ShardingEngine::finish_plain_backward() {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  TORCH_CHECK(phase_ == Phase::kOutsideStep && !is_in_backward_ && calls_.empty(),
              "gradients cannot be finalized within a pass. If one has raised, call "
              "reset_iter_state()");
  meet(Arrival::kAfterBackward);
  finish_step(agree(*mesh_.communicator(), data_ranks_, {closing_flags(false)},
                    "the sharded parameters' gradients")
                  .flags);
}

void ShardingEngine::end_step() {
  stop_following();
  running_ = nullptr;
  phase_ = Phase::kOutsideStep;
  replicas_run_apart_ = false;
  for_each_unit([](int /*index*/, Unit& unit) { unit.forget_rounded_gather(); });
  update_guard();
  // What is still held back must not leave during the next forward pass.
  with_gradient_.clear();
}

void ShardingEngine::abandon_step(bool is_job_alive) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  // A hook may raise while the gradients are being delivered.
  if (phase_ == Phase::kOutsideStep)
    for_each_unit([](int, Unit& unit) { unit.set_gradient_aside(); });
  forget_running_calls();
  end_step();
  if (is_job_alive) for_each_unit([](int /*index*/, Unit& unit) { unit.drop_gradients(); });
}

}  // namespace shardwright
