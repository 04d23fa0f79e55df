#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "shardwright/core/cost/network.h"
#include "shardwright/runtime/comm/group.h"

namespace shardwright {

class AgreementTree;

// Holds this rank's place in a job, and the groups that it has joined so far.
class Communicator {
 public:
  // Called by the members of a new group alone, when they first need it. A host group is on Gloo.
  using GroupFactory = std::function<c10::intrusive_ptr<c10d::ProcessGroup>(
      const std::vector<int>& ranks, bool on_host)>;

  struct Job {
    int rank = 0;
    int rank_count = 1;
    Network network;
    // That of the process groups.
    std::chrono::milliseconds timeout{};
    // Null in a process that runs alone.
    std::shared_ptr<StatusBoard> status_board;
    // Whether ranks on one host may talk through shared memory in place of Gloo.
    bool shares_memory = true;
    // If so, the other ranks do not exist, and this one does its own work alone.
    bool is_rehearsal = false;
  };

  Communicator(const Job& job, GroupFactory factory)
      : rank_(job.rank),
        rank_count_(job.rank_count),
        is_rehearsal_(job.is_rehearsal),
        network_(job.network),
        shared_memory_options_{job.rank / job.network.levels[0].rank_count, job.shares_memory,
                               job.timeout},
        monitor_(job.rank, job.status_board, job.timeout, [this] { abort(); }),
        factory_(std::move(factory)) {}
  ~Communicator() { monitor_.close(); }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return rank_; }
  int rank_count() const { return rank_count_; }
  bool is_rehearsal() const { return is_rehearsal_; }
  const Network& network() const { return network_; }
  // No collective may be in flight.
  void set_all_to_all(bool is_allowed);
  // It changes whenever the moves that were planned before may no longer be used.
  static uint64_t planning_epoch() { return epoch().load(std::memory_order_relaxed); }
  const Monitor& monitor() const { return monitor_; }

  ConcurrencyLimiter& limiter() { return limiter_; }

  // Gives the group of `ranks`, which all of them make when they first ask for it. A host group
  // carries tensors in host memory, whatever the job's backend is, on connections of its own. It
  // connects every pair of its members, so it is for few ranks; `agree` is for any number.
  const Group& group(std::vector<int> ranks, bool on_host = false);
  // Gives the tree on which `ranks` agree, which all of them make when they first ask for it.
  const AgreementTree& tree(const std::vector<int>& ranks);
  // Returns whether the ranks that run in step with this one have raised too. If not, or without a
  // tree of them, it tells the job why this rank is leaving.
  bool fails_together(const AgreementTree* in_step, const std::string& reason) const;
  // Breaks every group's connections, so that the ranks that wait for this one fail now.
  void abort();
  // Lets go of the process groups. Later collectives fail.
  void close();

 private:
  static std::atomic<uint64_t>& epoch() {
    static std::atomic<uint64_t> count;
    return count;
  }

  int rank_;
  int rank_count_;
  bool is_rehearsal_;
  Network network_;
  SharedMemoryOptions shared_memory_options_;
  Monitor monitor_;
  ConcurrencyLimiter limiter_;
  GroupFactory factory_;
  std::mutex mutex_;
  std::map<std::pair<std::vector<int>, bool>, std::unique_ptr<Group>> groups_;
  // By the ranks as callers list them, so that no call has to sort them.
  std::map<std::vector<int>, std::shared_ptr<const AgreementTree>> trees_;
};

}  // namespace shardwright
