#pragma once

#include <atomic>

#include "shardwright/core/cost/network.h"
#include "shardwright/core/layout/layout.h"
#include "shardwright/runtime/comm/concurrency_limiter.h"
#include "shardwright/runtime/comm/monitor.h"
#include "shardwright/runtime/comm/transport.h"

namespace shardwright {

// What each member of a reduce-scatter gets, as flat tensors that are made when they are needed.
struct Pieces {
  // By member. They are the same on every member.
  Shape counts;
  std::function<at::Tensor(int64_t member)> of_member;
  // All of them, back to back, and whether that takes no copy.
  std::function<at::Tensor()> all;
  bool lie_in_order = false;
};

// Collectives among some ranks. Tensors must be contiguous. Meta tensors pass through untouched.
class Group {
 public:
  // What the groups of one rank share.
  struct Surroundings {
    int own_rank = 0;
    const Network& network;
    const Monitor& monitor;
    ConcurrencyLimiter& limiter;
    // Names the group on all its members. Without it, the monitor finds no deadlock in its calls.
    std::optional<uint64_t> channel;
  };

  // `ranks` ascend, and hold the own rank.
  Group(std::vector<int> ranks, std::unique_ptr<Transport> transport,
        const Surroundings& surroundings);

  void share_memory(const SharedMemoryOptions& options) { transport_->share_memory(options); }
  bool shares_memory() const { return transport_->shares_memory(); }

  const std::vector<int>& ranks() const { return ranks_; }
  int64_t size() const { return std::ssize(ranks_); }
  int64_t own_index() const { return own_index_; }
  // For a caller that has the monitor watch its own messages.
  const Transport& transport() const { return *transport_; }

  // Both sum in place.
  void sum(const at::Tensor& tensor) const;
  Wait start_sum(const at::Tensor& tensor) const;
  // Fills a flat buffer in which each member has its own of `pieces`. It starts after the work of
  // the stream `after`, by default the current one.
  Wait start_gather(const at::Tensor& buffer, const std::vector<Range>& pieces,
                    const std::optional<c10::Stream>& after = std::nullopt) const;
  // Leaves the sum of each piece in its member's `total`, which may be that piece of `buffer`.
  // `scratch` has `scratch_for_scatter` elements.
  Wait start_scatter_sum(const at::Tensor& buffer, const std::vector<Range>& pieces,
                         const at::Tensor& scratch, const at::Tensor& total) const;
  // The same for terms that lie in no buffer, where the transport `has_loose_sums`. Other members
  // may call either.
  Wait start_scatter_sum(const LooseTerms& terms, const std::vector<Range>& pieces,
                         const at::Tensor& total, bool adds_to_total) const;
  int64_t scratch_for_scatter(const std::vector<Range>& pieces, const at::Tensor& like) const;

  // Starts an `exchange`, and keeps its messages alive. `own` is the part that stays here, which is
  // recorded with the rest, and gives the dtype and the device.
  Wait start_exchange(const char* kind, const std::vector<Message>& sent,
                      const std::vector<Message>& received, const at::Tensor& own) const;
  // Begins a collective of `whole` that is recorded once, and made of rounds. In each, every member
  // sends one message and receives one.
  using Rounds = std::function<Wait(const Message& sent, const Message& received)>;
  Rounds begin_rounds(const char* kind, const at::Tensor& whole) const;
  // Adds a message unless it is empty, in which case its other end leaves it out too.
  static void add_message(std::vector<Message>& messages, int peer, at::Tensor data);

  // Leaves `tensor` as it is, and may return it if the group has one rank.
  at::Tensor all_reduce(const at::Tensor& tensor, ReduceOp reduce) const;
  // Stacks the ranks' tensors.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  // Reduces each piece on its member. `like` gives the dtype and the device.
  at::Tensor reduce_scatter(const Pieces& pieces, ReduceOp reduce, const at::Tensor& like) const;
  // Delivers any messages, recorded as `kind`. Every member must call it, even with none.
  void exchange(const char* kind, const std::vector<Message>& sent,
                const std::vector<Message>& received, const at::Tensor& like) const;
  // Overwrites `tensor` with the first member's.
  void broadcast(const at::Tensor& tensor) const;

  // Says whether `exchange` is as fast as `all_gather`, which needs an even split and more memory.
  bool prefers_messages(c10::Device device) const;

  // Gathers each member's text, cut to a fixed length. It is not recorded.
  std::vector<std::string> gather_texts(const std::string& text, c10::Device device) const;
  // Fails on every member, with `complaint` and each one's text, unless all have the same `hash`.
  void expect_same(uint64_t hash, const std::string& text, const char* complaint,
                   c10::Device device) const;

  // Starts sends and receives, all on one device, and gives a wait for each. The limiter does not
  // hold them back, and they are not recorded.
  std::vector<Wait> start_transfers(const std::vector<PointToPoint>& transfers,
                                    bool as_batch) const;

  void abort() const;
  void close() { transport_->close(); }

 private:
  // One collective, as errors name it and as its messages are marked.
  struct Call {
    // As a profile shows it.
    const char* kind;
    std::string text;
    int tag = 0;
    c10::Device device = at::kCPU;
    CallMark mark;
  };

  CallMark mark(int tag) const;

  // `count` is the same on every member, or -1. `largest` is this rank's input or output.
  Call begin(const char* kind, const at::Tensor& like, int64_t count, int64_t largest) const;
  void complete(const Call& call, const std::function<Requests()>& start) const;
  void deliver(const Call& call, const std::vector<Message>& sent,
               const std::vector<Message>& received) const;
  Wait keep_going(Call call, const std::function<Requests()>& start, Wait afterwards = {}) const;
  Requests request_sum(const Call& call, const at::Tensor& tensor) const;
  at::Tensor stack_of(const Call& call, const at::Tensor& tensor) const;
  at::Tensor reduce_pieces(const Call& call, const Pieces& pieces, ReduceOp reduce,
                           const at::Tensor& like) const;
  at::Tensor sum_in_shared_memory(const Call& call, const at::Tensor& input, at::Tensor output,
                                  const std::vector<Range>& pieces, ReduceOp reduce) const;
  at::Tensor reduce_in_chunks(const Call& call, const at::Tensor& tensor, ReduceOp reduce) const;

  std::vector<int> ranks_;
  int64_t own_index_;
  std::string name_;
  std::unique_ptr<Transport> transport_;
  const Monitor& monitor_;
  ConcurrencyLimiter& limiter_;
  bool is_within_host_;
  std::optional<uint64_t> channel_;
  mutable std::atomic<uint64_t> call_count_ = 0;
};

// Gives the same hash in every process, which std::hash does not promise.
uint64_t hash_bytes(uint64_t hash, std::string_view bytes);

}  // namespace shardwright
