// Agreeing with the other ranks on what to gather and reduce, and bringing a step to its end.

#include <c10/util/ScopeExit.h>

#include "shardwright/runtime/comm/status_board.h"
#include "shardwright/runtime/parallel/accumulation.h"
#include "shardwright/runtime/sharding/engine.h"

namespace shardwright {
namespace {

const char* describe_arrival(Arrival arrival) {
  if (arrival == Arrival::kAfterForward) return "at the end of a forward pass";
  if (arrival == Arrival::kBeforeLastBackward)
    return "before the last backward pass of forward_backward";
  return arrival == Arrival::kFailed ? "has raised an error" : "at the end of a backward pass";
}

}  // namespace

bool ShardingEngine::may_reduce(const Unit& unit) const {
  const bool is_last_pass = (passes_ + 1) % accumulation_steps_ == 0;
  const bool waits = unit.options().keeps_whole_gradients || accumulation_steps_ > 1;
  return unit.synchronises && is_last_pass && !(waits && phase_ == Phase::kEarlyMicroBatches);
}

void ShardingEngine::swap_for(const Units& in_use) {
  for (const size_t index : std::exchange(swapped_, {})) {
    const std::shared_ptr<Unit> unit = entries_[index].unit.lock();
    if (in_use.contains(index)) {
      swapped_.insert(index);
    } else if (unit) {
      unit->swap(false);
    }
  }
  for (const size_t index : in_use) {
    if (swapped_.insert(index).second) entries_[index].unit.lock()->swap(true);
  }
}

void ShardingEngine::release_besides(const Units& kept) {
  std::erase_if(gathered_, [&](size_t index) {
    const Entry& entry = entries_[index];
    if (kept.contains(index) || entry.awaits_backward || entry.is_pinned) return false;
    if (const std::shared_ptr<Unit> unit = entry.unit.lock()) unit->release();
    return true;
  });
}

void ShardingEngine::finish_reductions() {
  for (const size_t index : std::exchange(reducing_, {})) {
    if (const std::shared_ptr<Unit> unit = entries_[index].unit.lock()) unit->finish_reduce();
  }
}

GatherRequests ShardingEngine::negotiate(GatherRequests requests) {
  requests.join_with(shard_control_);
  const auto unit_at = [&](size_t index) {
    std::shared_ptr<Unit> unit = entries_[index].unit.lock();
    TORCH_CHECK(unit, "another rank runs a sharded module that this rank has deleted");
    return unit;
  };
  // What a rank is waiting for goes out before what it only fetches ahead.
  for (const GatherRequests::Kind kind :
       {GatherRequests::kGatherNow, GatherRequests::kGatherAhead, GatherRequests::kReduce}) {
    for (size_t index = 0; index < entries_.size(); ++index) {
      if (!requests.has(index, kind) ||
          (kind == GatherRequests::kGatherAhead && requests.has(index, GatherRequests::kGatherNow)))
        continue;
      if (kind == GatherRequests::kReduce) {
        unit_at(index)->start_reduce();
        reducing_.insert(index);
        with_gradient_.erase(index);
      } else {
        unit_at(index)->start_gather();
        gathered_.insert(index);
      }
    }
  }
  return requests;
}

void ShardingEngine::arrange(const Units& ahead) {
  const Units in_use = units_in_use();
  Units wanted = in_use;
  wanted.insert(ahead.begin(), ahead.end());
  fetched_ahead_ = ahead;
  release_besides(wanted);
  GatherRequests requests(entries_.size(), Arrival::kWorking);
  for (const size_t index : wanted) {
    Unit& unit = *entries_[index].unit.lock();
    gathered_.insert(index);
    if (!unit.needs_gather()) continue;
    if (!unit.is_shared()) {
      unit.start_gather();
      continue;
    }
    requests.add(
        index, in_use.contains(index) ? GatherRequests::kGatherNow : GatherRequests::kGatherAhead);
  }
  bool reduces = false;
  for (const size_t index : with_gradient_) {
    const std::shared_ptr<Unit> unit = entries_[index].unit.lock();
    if (!unit || !unit->is_shared() || !unit->has_whole_gradient() || !may_reduce(*unit)) continue;
    if (in_use.contains(index) && backward_span_ != nullptr) continue;
    requests.add(index, GatherRequests::kReduce);
    reduces = true;
  }
  // The last reduction has had a whole site's time, and its buffers serve the next.
  if (reduces) finish_reductions();
  // Even with no wish: what a rank lacks depends on its past, and ranks that make the same calls
  // must make the same rounds, or they would miss each other in the model's own collectives.
  negotiate(std::move(requests));
  for (const size_t index : in_use) entries_[index].unit.lock()->finish_gather();
  swap_for(in_use);
}

GatherRequests ShardingEngine::serve(Arrival arrival) {
  const Units own = gathered_;
  while (true) {
    GatherRequests joined = negotiate({entries_.size(), arrival});
    if (!joined.includes(Arrival::kWorking)) return joined;
    release_besides(own);
    finish_reductions();
  }
}

void ShardingEngine::fail_to_reconcile(Arrival arrival, const Group& group) {
  has_concluded_ = true;
  TORCH_CHECK(false,
              "the ranks that share these parameters have taken paths that cannot be reconciled. "
              "Each may use any "
              "modules, but all must make the same calls of the whole model and of backward:",
              list_by_rank(group.ranks(), group.gather_texts(describe_arrival(arrival), at::kCPU)));
}

void ShardingEngine::meet(Arrival arrival) {
  if (!serve(arrival).is_only(arrival)) fail_to_reconcile(arrival, shard_control_);
}

void ShardingEngine::conclude(Arrival arrival) {
  const bool has_failed = arrival == Arrival::kFailed;
  if (!has_failed) {
    // One at a time, so that their buffers for receiving do not add up.
    for_each_unit([&](size_t index, const Unit& unit) {
      if (!unit.has_whole_gradient()) return;
      with_gradient_.insert(index);
      arrange({});
    });
  }
  // What is still held back must not leave during the next forward pass.
  with_gradient_.clear();
  const GatherRequests joined = serve(arrival);
  if (joined.includes(Arrival::kAfterForward) || joined.includes(Arrival::kBeforeLastBackward)) {
    fail_to_reconcile(arrival, shard_control_);
  }
  finish_reductions();
  // After the parameters' flags come the count of forward passes, its complement, which overlaps it
  // if groups of replicas have counted differently, and whether a rank has failed.
  std::vector<uint8_t> flags(parameter_count_ + 3);
  flags[parameter_count_] = std::exchange(forward_passes_, 0);
  flags[parameter_count_ + 1] = ~flags[parameter_count_];
  const auto flags_of = [&](size_t index, const Unit& unit) {
    return std::span(flags).subspan(entries_[index].first_parameter, unit.size());
  };
  for_each_unit([&](size_t index, const Unit& unit) { unit.write_usage(flags_of(index, unit)); });
  flags.back() = has_failed ? 1 : 0;
  data_control_.unite(flags, "the sharded parameters' gradients");
  has_concluded_ = true;
  if (flags.back() != 0) {
    const std::vector<std::string> places =
        data_control_.gather_texts(describe_arrival(arrival), at::kCPU);
    TORCH_CHECK(has_failed,
                "the step failed on another rank:", list_by_rank(data_control_.ranks(), places));
    return;
  }
  if ((flags[parameter_count_] & flags[parameter_count_ + 1]) != 0)
    fail_to_reconcile(arrival, data_control_);
  flags.resize(parameter_count_);
  std::vector<std::pair<size_t, Unit*>> finished;
  for_each_unit([&](size_t index, Unit& unit) {
    if (may_reduce(unit) &&
        std::ranges::count(flags_of(index, unit), 0) < std::ssize(flags_of(index, unit))) {
      finished.emplace_back(index, &unit);
    }
  });
  for (const auto& [index, unit] : finished) {
    if (!unit->is_shared()) unit->start_reduce();
    unit->start_replica_sum();
  }
  const bool was_step = std::exchange(phase_, Phase::kOutsideStep) != Phase::kOutsideStep;
  mesh_.set_independent_parts({});
  update_guard();
  // A step has weighted its replicas itself.
  for (const auto& [index, unit] : finished)
    unit->deliver(flags_of(index, *unit), was_step ? 1 : unit->divisor);
  if (was_step || std::ranges::count(flags, 1) > 0) ++passes_;
}

std::vector<at::Tensor> ShardingEngine::foreign_leaves(const at::Tensor& loss) const {
  std::vector<const torch::autograd::Node*> accumulators;
  for_each_unit(
      [&](size_t /*index*/, const Unit& unit) { unit.add_accumulators_to(accumulators); });
  return leaves_besides(accumulators, loss);
}

void ShardingEngine::begin_step(bool per_replica) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  TORCH_CHECK(phase_ == Phase::kOutsideStep, "forward_backward is already running on this model");
  for_each_unit([](size_t /*index*/, Unit& unit) {
    unit.catch_up();
    unit.set_gradient_aside();
  });
  phase_ = Phase::kEarlyMicroBatches;
  has_concluded_ = false;
  if (per_replica) mesh_.set_independent_parts(mesh_.replica_parts_in(data_parts_));
  update_guard();
}

void ShardingEngine::wait_for_replicas() {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  meet(Arrival::kBeforeLastBackward);
}

void ShardingEngine::before_last_backward(double scale) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  for_each_unit([&](size_t /*index*/, Unit& unit) {
    if (scale != 1) unit.scale_gradients(scale);
    unit.take_gradient_back();
  });
  phase_ = Phase::kLastMicroBatch;
}

void ShardingEngine::finish_step() {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  conclude(Arrival::kAfterBackward);
}

void ShardingEngine::abandon_step(bool tells_others) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  const auto reset = c10::make_scope_exit([&] {
    phase_ = Phase::kOutsideStep;
    mesh_.set_independent_parts({});
    update_guard();
  });
  calls_.clear();
  is_in_backward_ = false;
  backward_span_ = nullptr;
  swap_for(units_in_use());
  if (!tells_others) return;
  if (!has_concluded_) conclude(Arrival::kFailed);
  for_each_unit([](size_t /*index*/, Unit& unit) { unit.drop_gradients(); });
}

}  // namespace shardwright
