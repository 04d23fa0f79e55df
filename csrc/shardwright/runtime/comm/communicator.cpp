#include "shardwright/runtime/comm/communicator.h"

#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/runtime/comm/agreement_tree.h"
#include "shardwright/runtime/comm/purpose.h"

namespace shardwright {

const Group& Communicator::group(std::vector<int> ranks, bool on_host) {
  std::ranges::sort(ranks);
  std::unique_lock lock(mutex_);
  if (const auto known = groups_.find({ranks, on_host}); known != groups_.end())
    return *known->second;
  // The factory waits for other ranks, and may need Python's interpreter lock.
  lock.unlock();
  const uint64_t channel = hash_bytes(on_host ? 1 : 2, describe_ranks(ranks));
  const Group::Surroundings surroundings{rank_, network_, monitor_, limiter_, channel};
  std::unique_ptr<Group> made;
  if (ranks.size() == 1) {
    made = std::make_unique<Group>(ranks, transport_over(ranks, {}), surroundings);
  } else if (is_rehearsal_) {
    const int64_t own_index = std::ranges::lower_bound(ranks, rank_) - ranks.begin();
    made = std::make_unique<Group>(ranks, transport_to_absent_peers(own_index), surroundings);
  } else {
    std::string call = "the making of a group of ranks " + describe_ranks(ranks);
    for (const std::string_view part : {current_purpose().step, current_purpose().operation}) {
      if (!part.empty()) call.append(", for ").append(part);
    }
    const CallMark mark = monitor_.mark(hash_bytes(channel, "making"), ranks);
    const auto make = [&] {
      monitor_.meet(mark);
      made = std::make_unique<Group>(ranks, transport_over(ranks, factory_(ranks, on_host)),
                                     surroundings);
      made->share_memory(shared_memory_options_);
    };
    monitor_.watch(call, make, {}, mark);
  }
  lock.lock();
  return *groups_.emplace(std::pair(ranks, on_host), std::move(made)).first->second;
}

const AgreementTree& Communicator::tree(const std::vector<int>& ranks) {
  std::unique_lock lock(mutex_);
  if (const auto known = trees_.find(ranks); known != trees_.end()) return *known->second;
  lock.unlock();
  auto made = std::make_shared<const AgreementTree>(*this, ranks);
  lock.lock();
  return *trees_.emplace(ranks, std::move(made)).first->second;
}

void Communicator::set_all_to_all(bool is_allowed) {
  if (std::exchange(network_.has_all_to_all, is_allowed) != is_allowed) ++epoch();
}

bool Communicator::fails_together(const AgreementTree* in_step, const std::string& reason) const {
  // Ranks that compute on their CPUs can be further apart than hosts that only launch kernels.
  const std::chrono::seconds grace{monitor_.guards_accelerator() ? 2 : 5};
  if (in_step != nullptr && in_step->meets_within(grace)) return true;
  monitor_.post_exit(reason);
  return false;
}

void Communicator::abort() {
  const std::scoped_lock lock(mutex_);
  // All at once: aborting one of NCCL's communicators waits for the kernels of the others.
  std::vector<std::jthread> threads;
  threads.reserve(groups_.size());
  for (const auto& entry : groups_) threads.emplace_back([&entry] { entry.second->abort(); });
}

void Communicator::close() {
  monitor_.close();
  const std::scoped_lock lock(mutex_);
  factory_ = nullptr;
  for (auto& [ranks, group] : groups_) group->close();
}

}  // namespace shardwright
