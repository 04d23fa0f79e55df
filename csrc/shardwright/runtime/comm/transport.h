#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <span>
#include <vector>

#include "shardwright/core/shape.h"

namespace c10d {
class ProcessGroup;
}

namespace shardwright {

// Contiguous data for, or from, one rank of the job.
struct Message {
  int peer = 0;
  at::Tensor data;
};

// A rank's terms of a sum, as they lie.
struct LooseTerms {
  // What is summed. Under fp32 a tensor may also be of bf16, and under bf16 the total of fp32.
  at::ScalarType type = at::kFloat;
  // Contiguous tensors, each with its first element's place. They ascend, and what none of them
  // covers counts as zero.
  std::vector<std::pair<int64_t, at::Tensor>> tensors;
};

// One send or receive, in which only this rank and its peer take part.
struct PointToPoint {
  bool sends = false;
  Message message;
  // NCCL ignores it, and matches by order.
  int tag = 0;
  // As errors name it.
  std::string text;
};

// Something that a backend has started.
struct Request {
  // On an accelerator this only makes the current stream wait.
  std::function<void()> wait;
  // The one rank that it depends on, or -1.
  int peer = -1;
};
using Requests = std::vector<Request>;

struct SharedMemoryOptions {
  // Ranks that the launcher puts on different hosts never share memory.
  int host = 0;
  bool is_willing = true;
  std::chrono::milliseconds timeout{};
};

// One c10d process group. Tensors must be contiguous.
class Transport {
 public:
  // `ranks` ascend, as c10d numbers them.
  Transport(std::vector<int> ranks, const c10::intrusive_ptr<c10d::ProcessGroup>& process_group);
  ~Transport();
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  // On Gloo, it moves the traffic within each host to shared memory if it can. Every member must
  // call it, before anything else.
  void share_memory(const SharedMemoryOptions& options);
  bool shares_memory() const;
  // Whether `start_shared_sum` takes such tensors.
  bool has_shared_sums(const at::Tensor& like) const;
  // Whether `start_loose_sum` sums this tensor's type.
  bool has_loose_sums(const at::Tensor& like) const;

  // True on Gloo. Its collectives copy more than its messages do, and abort the process if ranks
  // disagree on a size, where a message with another tag only stays undelivered.
  bool prefers_messages(c10::Device device) const;

  // Every member must call this, but only those with messages communicate. A peer appears once at
  // most in each list.
  Requests start_messages(const std::vector<Message>& sent, const std::vector<Message>& received,
                          c10::Device device, int tag) const;
  Request start_all_gather(const at::Tensor& stack, const at::Tensor& own) const;
  Request start_reduce_scatter(const at::Tensor& own, const at::Tensor& stack) const;
  Request start_sum(const at::Tensor& tensor) const;
  // With `pieces`, each member gets only its own. `output` may be the memory of what it sums.
  Request start_shared_sum(const at::Tensor& input, const at::Tensor& output,
                           std::vector<Range> pieces, int tag) const;
  // The same for terms that lie in no buffer.
  Request start_loose_sum(const LooseTerms& terms, const at::Tensor& output, bool adds_to_output,
                          std::vector<Range> pieces, int tag) const;
  Request start_broadcast(const at::Tensor& tensor) const;

  // Starts sends and receives, and gives a request for each.
  Requests start_transfers(const std::vector<PointToPoint>& transfers, bool as_batch) const;
  // Starts one send or receive of host memory on Gloo, and returns its wait. It costs far less than
  // a tensor's message. The memory must stay until the wait or `abort` has returned. A `limit` of
  // zero means the group's time-out.
  std::function<void()> start_bytes(bool sends, int peer, std::span<std::byte> bytes, int tag,
                                    std::chrono::milliseconds limit) const;

  // Breaks the connections, so that other members' calls fail now.
  void abort(int own_rank) const;
  // Lets go of the process group.
  void close();

 private:
  struct Backend;

  int index_of(int rank) const;
  Requests start_device_messages(const std::vector<Message>& sent,
                                 const std::vector<Message>& received, c10::Device device) const;

  std::vector<int> ranks_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace shardwright
