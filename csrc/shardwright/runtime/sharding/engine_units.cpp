// Gathering, swapping, releasing and reducing the engine's units.

#include "shardwright/runtime/sharding/engine.h"

namespace shardwright {

std::shared_ptr<Unit> ShardingEngine::unit_at(int index) const {
  std::shared_ptr<Unit> unit = entries_[index].unit.lock();
  TORCH_CHECK(unit, "another rank runs a sharded module that this rank has deleted");
  return unit;
}

bool ShardingEngine::delivers(const Unit& unit) const {
  return unit.synchronises && (passes_ + 1) % accumulation_steps_ == 0;
}

void ShardingEngine::arrange(const Units& ahead) {
  const Units in_use = units_in_use();
  if (running_ != nullptr && !in_use.empty() &&
      (path_.visits.empty() || !std::ranges::equal(path_.visits.back(), in_use))) {
    path_.visits.emplace_back(in_use.begin(), in_use.end());
  }
  // The call ends by clearing the function, so it runs as a copy.
  if (leave_program_ && !follow_program(in_use)) {
    const std::function<void()> leave = leave_program_;
    leave();
  }
  if (!leave_program_) request(in_use, ahead);
  for (const int index : in_use) unit_at(index)->finish_gather();
  swap_for(in_use);
}

void ShardingEngine::start_gather(int index) {
  // Anywhere else the user may read a gathered weight, or what is written to it may be kept.
  unit_at(index)->start_gather(/*may_round=*/replicas_run_apart_ && held_.empty());
  gathered_.insert(index);
}

void ShardingEngine::start_reduce(int index) {
  unit_at(index)->start_reduce();
  reducing_.insert(index);
  with_gradient_.erase(index);
}

void ShardingEngine::swap_for(const Units& in_use) {
  for (const int index : std::exchange(swapped_, {})) {
    const std::shared_ptr<Unit> unit = entries_[index].unit.lock();
    if (in_use.contains(index)) {
      swapped_.insert(index);
    } else if (unit) {
      unit->show_gathered(false);
    }
  }
  for (const int index : in_use) {
    if (swapped_.insert(index).second) entries_[index].unit.lock()->show_gathered(true);
  }
}

void ShardingEngine::release_besides(const Units& kept) {
  std::erase_if(gathered_, [&](int index) {
    const Entry& entry = entries_[index];
    if (kept.contains(index) || planned_.contains(index) || entry.awaits_backward ||
        entry.is_pinned)
      return false;
    if (const std::shared_ptr<Unit> unit = entry.unit.lock()) unit->release();
    return true;
  });
}

void ShardingEngine::finish_reductions() {
  for (const int index : std::exchange(reducing_, {})) {
    if (const std::shared_ptr<Unit> unit = entries_[index].unit.lock()) unit->finish_reduce();
  }
}

}  // namespace shardwright
