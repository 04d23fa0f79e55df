// The transport of a rehearsal. It takes the same paths as shared memory does on CPUs, and as NCCL
// does elsewhere, so that a group makes the same buffers as in a real job.

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/shared_memory.h"
#include "shardwright/runtime/comm/transport.h"

namespace shardwright {
namespace {

void fill_with_copies(const at::Tensor& target, const at::Tensor& source) {
  const at::Tensor to = as_bytes(target);
  const at::Tensor from = as_bytes(source).slice(0, 0, to.numel());
  if (from.numel() == 0) {
    to.zero_();
    return;
  }
  const int64_t rest = to.numel() % from.numel();
  to.slice(0, rest).view({-1, from.numel()}).copy_(from);
  to.slice(0, 0, rest).copy_(from.slice(0, 0, rest));
}

class AbsentTransport final : public Transport {
 public:
  explicit AbsentTransport(int64_t own_index) : own_index_(own_index) {}

  bool are_peers_absent() const override { return true; }
  void share_memory(const SharedMemoryOptions& /*options*/) override {}
  bool shares_memory() const override { return false; }
  bool has_shared_sums(const at::Tensor& like) const override {
    return like.is_cpu() && SharedMemoryBackend::can_sum(like.scalar_type());
  }
  bool has_loose_sums(const at::Tensor& like) const override {
    return has_shared_sums(like) && like.scalar_type() != at::kHalf;
  }
  bool prefers_messages(c10::Device device) const override { return device.is_cpu(); }

  Requests start_messages(const std::vector<Message>& sent, const std::vector<Message>& received,
                          c10::Device /*device*/, int /*tag*/) const override {
    const at::NoGradGuard no_grad;
    for (const auto& [peer, data] : received) {
      const auto answered = std::ranges::find(sent, peer, &Message::peer);
      if (sent.empty()) {
        as_bytes(data).zero_();
      } else {
        fill_with_copies(data, (answered == sent.end() ? sent[0] : *answered).data);
      }
    }
    // A real backend holds its messages until they have been waited for.
    return {{[sent, received] {}}};
  }

  Request start_all_gather(const at::Tensor& stack, const at::Tensor& own) const override {
    const at::Tensor from = as_bytes(own);
    const at::Tensor pieces = as_bytes(stack).view({-1, from.numel()});
    // The rank's own piece may already lie in its place.
    pieces.slice(0, 0, own_index_).copy_(from);
    pieces.slice(0, own_index_ + 1).copy_(from);
    pieces[own_index_].copy_(from);
    return done();
  }

  Request start_reduce_scatter(const at::Tensor& own, const at::Tensor& stack) const override {
    own.view(-1).copy_(stack.view({-1, own.numel()})[own_index_]);
    return done();
  }

  Request start_sum(const at::Tensor& /*tensor*/) const override { return done(); }

  Request start_shared_sum(const at::Tensor& input, const at::Tensor& output,
                           std::vector<Range> pieces, int /*tag*/) const override {
    const Range own = pieces.empty() ? Range{0, input.numel()} : pieces[own_index_];
    output.variable_data().view(-1).copy_(
        input.variable_data().view(-1).slice(0, own.begin, own.end));
    return {[input] {}};
  }

  Request start_loose_sum(const LooseTerms& terms, const at::Tensor& output, bool adds_to_output,
                          std::vector<Range> pieces, int /*tag*/) const override {
    const Range own = pieces[own_index_];
    const at::Tensor total = output.variable_data().view(-1);
    if (!adds_to_output) total.zero_();
    for (const auto& [place, tensor] : terms.tensors) {
      const int64_t begin = std::max(place, own.begin);
      const int64_t count = std::min(place + tensor.numel(), own.end) - begin;
      if (count <= 0) continue;
      total.narrow(0, begin - own.begin, count)
          .add_(tensor.variable_data().view(-1).narrow(0, begin - place, count));
    }
    return {[terms] {}};
  }

  Request start_broadcast(const at::Tensor& /*tensor*/) const override { return done(); }

  Requests start_transfers(const std::vector<PointToPoint>& transfers,
                           bool /*as_batch*/) const override {
    for (const PointToPoint& transfer : transfers) {
      if (!transfer.sends) transfer.message.data.zero_();
    }
    return {transfers.size(), done()};
  }

  std::function<void()> start_bytes(bool /*sends*/, int /*peer*/, std::span<std::byte> /*bytes*/,
                                    int /*tag*/,
                                    std::chrono::milliseconds /*limit*/) const override {
    TORCH_CHECK(false, "a rank that rehearses agrees with itself alone");
  }

  void abort(int /*own_rank*/) const override {}
  void close() override {}

 private:
  static Request done() {
    return {[] {}};
  }

  int64_t own_index_;
};

}  // namespace

std::unique_ptr<Transport> transport_to_absent_peers(int64_t own_index) {
  return std::make_unique<AbsentTransport>(own_index);
}

}  // namespace shardwright
