#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "shardwright/core/transport/endpoint.h"
#include "shardwright/runtime/comm/transport.h"
#include "shardwright/runtime/comm/worker.h"

namespace shardwright {

// A c10d backend for contiguous CPU tensors. Members on one host talk through shared memory, and
// the rest through the Gloo backend that it was made from.
class SharedMemoryBackend : public c10d::Backend {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;

  // Every member must call it. It gives all of them null if one is unwilling or cannot have the
  // memory, or if no two share a host. `ranks` are the job's, by member.
  static c10::intrusive_ptr<SharedMemoryBackend> join(const c10::intrusive_ptr<c10d::Backend>& gloo,
                                                      const std::vector<int>& ranks,
                                                      const SharedMemoryOptions& options);

  // `hosts` has the members of each host. `endpoint` is null for a member that is alone on its own.
  SharedMemoryBackend(c10::intrusive_ptr<c10d::Backend> gloo, std::vector<std::vector<int>> hosts,
                      std::shared_ptr<Endpoint> endpoint, std::chrono::milliseconds timeout);
  ~SharedMemoryBackend() override;

  const std::string getBackendName() const override { return "shardwright_shared_memory"; }

  Handle send(std::vector<at::Tensor>& tensors, int peer, int tag) override;
  Handle recv(std::vector<at::Tensor>& tensors, int peer, int tag) override;
  Handle allreduce(std::vector<at::Tensor>& tensors,
                   const c10d::AllreduceOptions& options) override;
  void abort() override;

  bool is_neighbour(int member) const { return neighbour_index(member) >= 0; }
  // Does `Transport::start_bytes` for a neighbour.
  std::function<void()> start_bytes(bool sends, int member, std::span<std::byte> bytes, int tag,
                                    std::chrono::milliseconds limit) const;

  // Sums tensors of a type that `can_sum`. With `pieces`, each member gets only its own
  // range of the elements. `output` may be the memory of what it sums.
  Handle sum(const at::Tensor& input, const at::Tensor& output, std::vector<Range> pieces, int tag);
  static bool can_sum(at::ScalarType type);
  // Does `Transport::start_loose_sum`, which needs all members on one host.
  Handle sum_loosely(const LooseTerms& terms, const at::Tensor& output, bool adds_to_output,
                     std::vector<Range> pieces, int tag);
  bool can_sum_loosely(at::ScalarType type) const;

 private:
  class Transfer;

  // Its index among the members of this host, or -1.
  int neighbour_index(int member) const { return neighbour_indices_[member]; }
  Handle keep(c10::intrusive_ptr<Transfer> transfer);
  Handle keep(Ticket ticket, std::vector<at::Tensor> tensors);

  // These three are in shared_memory_sums.cpp.
  Ticket sum_on_host(const at::Tensor& input, const at::Tensor& output, std::vector<Range> pieces,
                     int tag) const;
  void sum_across_hosts(const at::Tensor& input, const at::Tensor& output,
                        std::vector<Range> pieces, int tag);
  void exchange(const std::vector<std::pair<int, at::Tensor>>& sent,
                const std::vector<std::pair<int, at::Tensor>>& received, int tag);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> neighbour_indices_;
  std::shared_ptr<Endpoint> endpoint_;
  std::chrono::milliseconds timeout_;

  // Transfers that may be unfinished. A caller may drop one, but its tensors must stay. They are
  // let go on callers' threads alone, since that may need Python's interpreter lock.
  std::mutex mutex_;
  std::vector<c10::intrusive_ptr<Transfer>> kept_;
  // Only with several hosts.
  std::unique_ptr<Worker> worker_;
};

}  // namespace shardwright
