// The transport over one c10d process group.

#include <ATen/Functions.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/runtime/comm/shared_memory.h"
#include "shardwright/runtime/comm/tags.h"
#include "shardwright/runtime/comm/transport.h"

namespace shardwright {
namespace {

at::Tensor as_reals(const at::Tensor& tensor) {
  return (tensor.is_complex() ? at::view_as_real(tensor) : tensor).view(-1);
}

// torch renamed these two, and warns about the old names.
template <typename ProcessGroup>
auto all_gather_into(ProcessGroup& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { group.all_gather_single(output, input); }) {
    return group.all_gather_single(output, input);
  } else {
    return group._allgather_base(output, input);
  }
}

template <typename ProcessGroup>
auto reduce_scatter_into(ProcessGroup& group, at::Tensor output, at::Tensor input) {
  if constexpr (requires { group.reduce_scatter_single(output, input); }) {
    return group.reduce_scatter_single(output, input);
  } else {
    return group._reduce_scatter_base(output, input);
  }
}

Request request_of(c10::intrusive_ptr<c10d::Work> work, int peer = -1) {
  if (!work) return {[] {}};
  return {[work = std::move(work)] { work->wait(); }, peer};
}

class ProcessGroupTransport final : public Transport {
 public:
  ProcessGroupTransport(std::vector<int> ranks, c10::intrusive_ptr<c10d::ProcessGroup> group)
      : ranks_(std::move(ranks)), group_(std::move(group)) {}

  bool are_peers_absent() const override { return false; }

  void close() override {
    shared_.reset();
    group_.reset();
  }

  void share_memory(const SharedMemoryOptions& options) override {
    const std::vector<c10::Device> devices = group_->getDeviceTypes();
    if (std::ranges::none_of(devices, &c10::Device::is_cpu) || !prefers_messages(at::kCPU)) return;
    shared_ = SharedMemoryBackend::join(group_->getBackend(at::kCPU), ranks_, options);
  }

  bool shares_memory() const override { return static_cast<bool>(shared_); }

  bool has_shared_sums(const at::Tensor& like) const override {
    return shared_ && like.is_cpu() &&
           SharedMemoryBackend::can_sum(c10::toRealValueType(like.scalar_type()));
  }

  bool has_loose_sums(const at::Tensor& like) const override {
    return shared_ && like.is_cpu() && shared_->can_sum_loosely(like.scalar_type());
  }

  bool prefers_messages(c10::Device device) const override {
    c10d::ProcessGroup& group = *group_;
    return group.hasBackends() && group.getBackend(device.type())->getBackendName() == "gloo";
  }

  Requests start_messages(const std::vector<Message>& sent, const std::vector<Message>& received,
                          c10::Device device, int tag) const override {
    if (!prefers_messages(device)) return start_device_messages(sent, received, device);
    // Gloo's messages read and write host memory only.
    const auto messenger =
        shared_ ? c10::intrusive_ptr<c10d::Backend>(shared_) : group_->getBackend(device.type());
    Requests requests;
    for (const auto& [peer, data] : received) {
      std::vector buffer{data.is_cpu() ? data : at::empty_like(data, at::kCPU)};
      Request& request =
          requests.emplace_back(request_of(messenger->recv(buffer, index_of(peer), tag), peer));
      if (data.is_cpu()) continue;
      request.wait = [wait = request.wait, target = data, staged = buffer[0]] {
        wait();
        target.copy_(staged);
      };
    }
    for (const auto& [peer, data] : sent) {
      std::vector buffer{data.cpu()};
      requests.push_back(request_of(messenger->send(buffer, index_of(peer), tag), peer));
    }
    return requests;
  }

  Requests start_transfers(const std::vector<PointToPoint>& transfers,
                           bool as_batch) const override {
    const c10::Device device = transfers.at(0).message.data.device();
    Requests requests;
    // Gloo has no batches, and needs none: its calls never block each other.
    if (prefers_messages(device)) {
      for (const PointToPoint& transfer : transfers) {
        const std::vector messages{transfer.message};
        requests.push_back(transfer.sends ? start_messages(messages, {}, device, transfer.tag)[0]
                                          : start_messages({}, messages, device, transfer.tag)[0]);
      }
      return requests;
    }
    c10d::ProcessGroup& group = *group_;
    as_batch = as_batch && group.getBackend(device.type())->supportsCoalescing();
    if (as_batch) group.startCoalescing(device.type());
    for (const auto& [sends, message, tag, text] : transfers) {
      std::vector buffer{message.data};
      const int peer = index_of(message.peer);
      requests.push_back(request_of(
          sends ? group.send(buffer, peer, tag) : group.recv(buffer, peer, tag), message.peer));
    }
    if (as_batch) std::ranges::fill(requests, request_of(group.endCoalescing(device.type())));
    return requests;
  }

  std::function<void()> start_bytes(bool sends, int peer, std::span<std::byte> bytes, int tag,
                                    std::chrono::milliseconds limit) const override {
    TORCH_CHECK(group_, "the group has been closed");
    const int member = index_of(peer);
    if (shared_ && shared_->is_neighbour(member))
      return shared_->start_bytes(sends, member, bytes, tag, limit);
    const auto gloo = group_->getBackend(at::kCPU);
    std::vector buffer{at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
    return [work = sends ? gloo->send(buffer, member, tag) : gloo->recv(buffer, member, tag),
            limit] { work->wait(limit); };
  }

  void abort(int own_rank) const override {
    if (!group_) return;
    if (shared_) shared_->abort();
    try {
      group_->abort();
      if (!prefers_messages(at::kCPU)) return;
    } catch (const std::exception&) {
      return;
    }
    // Gloo's own `abort` does nothing, but it closes a group's connections when a wait times out.
    for (const int rank : ranks_) {
      if (rank == own_rank) continue;
      try {
        std::vector buffer{at::empty({1})};
        group_->getBackend(at::kCPU)
            ->recv(buffer, index_of(rank), kUnansweredTag)
            ->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        continue;
      }
    }
  }

  Request start_all_gather(const at::Tensor& stack, const at::Tensor& own) const override {
    return request_of(all_gather_into(*group_, as_bytes(stack), as_bytes(own)));
  }

  Request start_reduce_scatter(const at::Tensor& own, const at::Tensor& stack) const override {
    return request_of(reduce_scatter_into(*group_, as_reals(own), as_reals(stack)));
  }

  Request start_sum(const at::Tensor& tensor) const override {
    std::vector tensors{as_reals(tensor)};
    return request_of(group_->allreduce(tensors));
  }

  Request start_shared_sum(const at::Tensor& input, const at::Tensor& output,
                           std::vector<Range> pieces, int tag) const override {
    if (!input.is_complex()) return request_of(shared_->sum(input, output, std::move(pieces), tag));
    for (Range& piece : pieces) piece = {2 * piece.begin, 2 * piece.end};
    return start_shared_sum(as_reals(input), as_reals(output), std::move(pieces), tag);
  }

  Request start_loose_sum(const LooseTerms& terms, const at::Tensor& output, bool adds_to_output,
                          std::vector<Range> pieces, int tag) const override {
    return request_of(shared_->sum_loosely(terms, output, adds_to_output, std::move(pieces), tag));
  }

  Request start_broadcast(const at::Tensor& tensor) const override {
    std::vector tensors{as_bytes(tensor)};
    return request_of(group_->broadcast(tensors));
  }

 private:
  int index_of(int rank) const {
    return static_cast<int>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
  }

  Requests start_device_messages(const std::vector<Message>& sent,
                                 const std::vector<Message>& received, c10::Device device) const {
    // NCCL may make a group's communicator in its first call, which must then have every member.
    if (!std::exchange(has_met_, true))
      start_sum(at::zeros({1}, at::dtype(at::kFloat).device(device))).wait();
    std::vector<PointToPoint> transfers;
    transfers.reserve(sent.size() + received.size());
    for (const auto& [peer, data] : sent) transfers.push_back({true, {peer, as_bytes(data)}});
    for (const auto& [peer, data] : received) transfers.push_back({false, {peer, as_bytes(data)}});
    std::erase_if(transfers,
                  [](const PointToPoint& transfer) { return transfer.message.data.numel() == 0; });
    if (transfers.empty()) return {};
    // All ranks take their pairs in one order, and the lower rank sends first. That cannot deadlock
    // even on a backend without batches.
    std::ranges::stable_sort(transfers, {}, [&](const PointToPoint& transfer) {
      const bool is_lower = group_->getRank() < index_of(transfer.message.peer);
      return std::pair(transfer.message.peer, transfer.sends != is_lower);
    });
    return {{[transfers, requests = start_transfers(transfers, true)] {
      for (const Request& request : requests) request.wait();
    }}};
  }

  std::vector<int> ranks_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  c10::intrusive_ptr<SharedMemoryBackend> shared_;
  mutable bool has_met_ = false;
};

}  // namespace

std::unique_ptr<Transport> transport_over(std::vector<int> ranks,
                                          c10::intrusive_ptr<c10d::ProcessGroup> process_group) {
  return std::make_unique<ProcessGroupTransport>(std::move(ranks), std::move(process_group));
}

}  // namespace shardwright
