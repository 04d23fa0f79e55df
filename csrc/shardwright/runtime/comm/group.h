#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "shardwright/core/layout/layout.h"

namespace c10d {
class ProcessGroup;
}

namespace shardwright {

// Waits for a collective that has been started. On an accelerator it makes the current stream wait.
using Wait = std::function<void()>;

// Collectives among some ranks. This is the only place that calls c10d, and it asks for nothing
// that is particular to a backend. Tensors must be contiguous. Meta tensors pass through untouched.
class Group {
 public:
  // `ranks` ascend, as c10d numbers them.
  Group(std::vector<int> ranks, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group);
  ~Group();
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  const std::vector<int>& ranks() const { return ranks_; }
  int64_t size() const { return std::ssize(ranks_); }

  // Sums in place.
  Wait start_sum(const at::Tensor& tensor) const;
  // Leaves `tensor` as it is, and may return it if the group has one rank.
  at::Tensor all_reduce(const at::Tensor& tensor, ReduceOp reduce) const;
  // Stacks the ranks' tensors.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  // Sums the ranks' stacks, and gives each rank its own row.
  at::Tensor reduce_scatter(const at::Tensor& stack) const;
  // Counts are in elements of the flat tensors, by member.
  at::Tensor all_to_all(const at::Tensor& sent, std::vector<int64_t> send_counts,
                        std::vector<int64_t> receive_counts) const;
  // Overwrites `tensor` with the first member's.
  void broadcast(const at::Tensor& tensor) const;

  // Whether backends can sum this type themselves.
  static bool sums_natively(at::ScalarType type);

  // Lets go of the process group. Later collectives fail.
  void close();

 private:
  struct Backend;

  // Announces the collective, and says whether there is anything to send.
  bool begin(const char* kind, const at::Tensor& largest) const;
  c10d::ProcessGroup& process_group() const;

  std::vector<int> ranks_;
  std::unique_ptr<Backend> backend_;
};

// This rank's place in a job, and the groups that it has joined so far.
class Communicator {
 public:
  // Called by the members of a new group alone, when they first need it.
  using GroupFactory =
      std::function<c10::intrusive_ptr<c10d::ProcessGroup>(const std::vector<int>& ranks)>;

  Communicator(int rank, int rank_count, GroupFactory factory)
      : rank_(rank), rank_count_(rank_count), factory_(std::move(factory)) {}

  int rank() const { return rank_; }
  int rank_count() const { return rank_count_; }

  const Group& group(std::vector<int> ranks);
  void close();

 private:
  int rank_;
  int rank_count_;
  GroupFactory factory_;
  std::mutex mutex_;
  std::map<std::vector<int>, std::unique_ptr<Group>> groups_;
};

}  // namespace shardwright
