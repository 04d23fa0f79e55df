#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>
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

// Carries one group's data. Tensors must be contiguous.
class Transport {
 public:
  Transport() = default;
  virtual ~Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  // Whether the other members are only pretended, as in a rehearsal.
  virtual bool are_peers_absent() const = 0;

  // On Gloo, it moves the traffic within each host to shared memory if it can. Every member must
  // call it, before anything else.
  virtual void share_memory(const SharedMemoryOptions& options) = 0;
  virtual bool shares_memory() const = 0;
  // Whether `start_shared_sum` takes such tensors.
  virtual bool has_shared_sums(const at::Tensor& like) const = 0;
  // Whether `start_loose_sum` sums this tensor's type.
  virtual bool has_loose_sums(const at::Tensor& like) const = 0;

  // True on Gloo. Its collectives copy more than its messages do, and abort the process if ranks
  // disagree on a size, where a message with another tag only stays undelivered.
  virtual bool prefers_messages(c10::Device device) const = 0;

  // Every member must call this, but only those with messages communicate. A peer appears once at
  // most in each list.
  virtual Requests start_messages(const std::vector<Message>& sent,
                                  const std::vector<Message>& received, c10::Device device,
                                  int tag) const = 0;
  virtual Request start_all_gather(const at::Tensor& stack, const at::Tensor& own) const = 0;
  virtual Request start_reduce_scatter(const at::Tensor& own, const at::Tensor& stack) const = 0;
  virtual Request start_sum(const at::Tensor& tensor) const = 0;
  // With `pieces`, each member gets only its own. `output` may be the memory of what it sums.
  virtual Request start_shared_sum(const at::Tensor& input, const at::Tensor& output,
                                   std::vector<Range> pieces, int tag) const = 0;
  // The same for terms that lie in no buffer.
  virtual Request start_loose_sum(const LooseTerms& terms, const at::Tensor& output,
                                  bool adds_to_output, std::vector<Range> pieces,
                                  int tag) const = 0;
  virtual Request start_broadcast(const at::Tensor& tensor) const = 0;

  // Starts sends and receives, and gives a request for each.
  virtual Requests start_transfers(const std::vector<PointToPoint>& transfers,
                                   bool as_batch) const = 0;
  // Starts one send or receive of host memory on Gloo, and returns its wait. It costs far less than
  // a tensor's message. The memory must stay until the wait or `abort` has returned. A `limit` of
  // zero means the group's time-out.
  virtual std::function<void()> start_bytes(bool sends, int peer, std::span<std::byte> bytes,
                                            int tag, std::chrono::milliseconds limit) const = 0;

  // Breaks the connections, so that other members' calls fail now.
  virtual void abort(int own_rank) const = 0;
  // Lets go of the connections.
  virtual void close() = 0;
};

// `ranks` ascend, as c10d numbers them.
std::unique_ptr<Transport> transport_over(std::vector<int> ranks,
                                          c10::intrusive_ptr<c10d::ProcessGroup> process_group);

// Moves nothing. A rank that rehearses gets copies of its own data in the place of its peers', so
// that its kernels meet ordinary numbers.
std::unique_ptr<Transport> transport_to_absent_peers(int64_t own_index);

// Data that is only moved goes as bytes, which every backend takes.
inline at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

}  // namespace shardwright
