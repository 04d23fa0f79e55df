#include "shardwright/runtime/comm/transport.h"

#include <ATen/Functions.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/runtime/comm/shared_memory.h"
#include "shardwright/runtime/comm/tags.h"

namespace shardwright {
namespace {

// Data that is only moved goes as bytes, which every backend takes.
at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
}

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

}  // namespace

struct Transport::Backend {
  // What carries messages in host memory, where the group is on Gloo.
  c10::intrusive_ptr<c10d::Backend> messenger(c10::DeviceType type) const {
    return shared ? c10::intrusive_ptr<c10d::Backend>(shared) : group->getBackend(type);
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group;
  c10::intrusive_ptr<SharedMemoryBackend> shared;
  bool has_met = false;
};

Transport::Transport(std::vector<int> ranks,
                     const c10::intrusive_ptr<c10d::ProcessGroup>& process_group)
    : ranks_(std::move(ranks)), backend_(std::make_unique<Backend>(process_group)) {}

Transport::~Transport() = default;

void Transport::close() {
  backend_->shared.reset();
  backend_->group.reset();
}

void Transport::share_memory(const SharedMemoryOptions& options) {
  const std::vector<c10::Device> devices = backend_->group->getDeviceTypes();
  if (std::ranges::none_of(devices, &c10::Device::is_cpu) || !prefers_messages(at::kCPU)) return;
  backend_->shared =
      SharedMemoryBackend::join(backend_->group->getBackend(at::kCPU), ranks_, options);
}

bool Transport::shares_memory() const { return static_cast<bool>(backend_->shared); }

bool Transport::has_shared_sums(const at::Tensor& like) const {
  return backend_->shared && like.is_cpu() &&
         SharedMemoryBackend::can_sum(c10::toRealValueType(like.scalar_type()));
}

bool Transport::has_loose_sums(const at::Tensor& like) const {
  return backend_->shared && like.is_cpu() && backend_->shared->can_sum_loosely(like.scalar_type());
}

int Transport::index_of(int rank) const {
  return static_cast<int>(std::ranges::lower_bound(ranks_, rank) - ranks_.begin());
}

bool Transport::prefers_messages(c10::Device device) const {
  c10d::ProcessGroup& group = *backend_->group;
  return group.hasBackends() && group.getBackend(device.type())->getBackendName() == "gloo";
}

Requests Transport::start_device_messages(const std::vector<Message>& sent,
                                          const std::vector<Message>& received,
                                          c10::Device device) const {
  // NCCL may make a group's communicator in its first call, which must then have every member.
  if (!std::exchange(backend_->has_met, true))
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
    const bool is_lower = backend_->group->getRank() < index_of(transfer.message.peer);
    return std::pair(transfer.message.peer, transfer.sends != is_lower);
  });
  return {{[transfers, requests = start_transfers(transfers, true)] {
    for (const Request& request : requests) request.wait();
  }}};
}

Requests Transport::start_messages(const std::vector<Message>& sent,
                                   const std::vector<Message>& received, c10::Device device,
                                   int tag) const {
  if (!prefers_messages(device)) return start_device_messages(sent, received, device);
  // Gloo's messages read and write host memory only.
  const auto messenger = backend_->messenger(device.type());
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

Requests Transport::start_transfers(const std::vector<PointToPoint>& transfers,
                                    bool as_batch) const {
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
  c10d::ProcessGroup& group = *backend_->group;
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

std::function<void()> Transport::start_bytes(bool sends, int peer, std::span<std::byte> bytes,
                                             int tag, std::chrono::milliseconds limit) const {
  TORCH_CHECK(backend_->group, "the group has been closed");
  const int member = index_of(peer);
  if (backend_->shared && backend_->shared->is_neighbour(member))
    return backend_->shared->start_bytes(sends, member, bytes, tag, limit);
  const auto gloo = backend_->group->getBackend(at::kCPU);
  std::vector buffer{at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
  return [work = sends ? gloo->send(buffer, member, tag) : gloo->recv(buffer, member, tag), limit] {
    work->wait(limit);
  };
}

void Transport::abort(int own_rank) const {
  if (!backend_->group) return;
  if (backend_->shared) backend_->shared->abort();
  try {
    backend_->group->abort();
    if (!prefers_messages(at::kCPU)) return;
  } catch (const std::exception&) {
    return;
  }
  // Gloo's own `abort` does nothing, but it closes a group's connections when a wait times out.
  for (const int rank : ranks_) {
    if (rank == own_rank) continue;
    try {
      std::vector buffer{at::empty({1})};
      backend_->group->getBackend(at::kCPU)
          ->recv(buffer, index_of(rank), kUnansweredTag)
          ->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      continue;
    }
  }
}

Request Transport::start_all_gather(const at::Tensor& stack, const at::Tensor& own) const {
  return request_of(all_gather_into(*backend_->group, as_bytes(stack), as_bytes(own)));
}

Request Transport::start_reduce_scatter(const at::Tensor& own, const at::Tensor& stack) const {
  return request_of(reduce_scatter_into(*backend_->group, as_reals(own), as_reals(stack)));
}

Request Transport::start_sum(const at::Tensor& tensor) const {
  std::vector tensors{as_reals(tensor)};
  return request_of(backend_->group->allreduce(tensors));
}

Request Transport::start_shared_sum(const at::Tensor& input, const at::Tensor& output,
                                    std::vector<Range> pieces, int tag) const {
  if (!input.is_complex())
    return request_of(backend_->shared->sum(input, output, std::move(pieces), tag));
  for (Range& piece : pieces) piece = {2 * piece.begin, 2 * piece.end};
  return start_shared_sum(as_reals(input), as_reals(output), std::move(pieces), tag);
}

Request Transport::start_loose_sum(const LooseTerms& terms, const at::Tensor& output,
                                   bool adds_to_output, std::vector<Range> pieces, int tag) const {
  return request_of(
      backend_->shared->sum_loosely(terms, output, adds_to_output, std::move(pieces), tag));
}

Request Transport::start_broadcast(const at::Tensor& tensor) const {
  std::vector tensors{as_bytes(tensor)};
  return request_of(backend_->group->broadcast(tensors));
}

}  // namespace shardwright
