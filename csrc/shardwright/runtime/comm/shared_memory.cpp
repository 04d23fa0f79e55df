#include "shardwright/runtime/comm/shared_memory.h"

#include <ATen/Functions.h>

namespace shardwright {
namespace {

std::span<std::byte> memory_of(const std::vector<at::Tensor>& tensors) {
  TORCH_CHECK(tensors.size() == 1 && tensors[0].is_cpu() && tensors[0].is_contiguous(),
              "shared memory carries one contiguous CPU tensor at a time");
  return {static_cast<std::byte*>(tensors[0].data_ptr()), tensors[0].nbytes()};
}

// The same memory as a flat tensor, without a claim on it.
at::Tensor borrowed(const at::Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), {tensor.numel()}, at::dtype(tensor.dtype()));
}

}  // namespace

// Either an operation of the endpoint, or a task of the worker.
class SharedMemoryBackend::Transfer : public c10d::Work {
 public:
  bool isCompleted() override {
    return ticket ? ticket->is_done.load()
                  : task.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  bool wait(std::chrono::milliseconds limit) override {
    if (ticket) {
      endpoint->wait(*ticket, limit == kNoTimeout ? timeout : limit);
    } else {
      task.get();
    }
    if (const auto finish = std::exchange(afterwards, {})) finish();
    // Their owners may be waiting to be the last that hold them.
    tensors.clear();
    return true;
  }

  std::shared_ptr<Endpoint> endpoint;
  Ticket ticket;
  std::chrono::milliseconds timeout{};
  std::shared_future<void> task;
  std::vector<at::Tensor> tensors;
  std::function<void()> afterwards;
};

SharedMemoryBackend::SharedMemoryBackend(c10::intrusive_ptr<c10d::Backend> gloo,
                                         std::vector<std::vector<int>> hosts,
                                         std::shared_ptr<Endpoint> endpoint,
                                         std::chrono::milliseconds timeout)
    : Backend(gloo->getRank(), gloo->getSize()),
      gloo_(std::move(gloo)),
      hosts_(std::move(hosts)),
      neighbour_indices_(size_, -1),
      endpoint_(std::move(endpoint)),
      timeout_(timeout),
      worker_(hosts_.size() > 1 ? std::make_unique<Worker>() : nullptr) {
  for (const std::vector<int>& host : hosts_) {
    if (!std::ranges::binary_search(host, rank_)) continue;
    for (int index = 0; index < std::ssize(host); ++index) neighbour_indices_[host[index]] = index;
  }
}

SharedMemoryBackend::~SharedMemoryBackend() {
  if (endpoint_) endpoint_->close();
}

void SharedMemoryBackend::abort() {
  if (endpoint_) endpoint_->close();
}

SharedMemoryBackend::Handle SharedMemoryBackend::keep(c10::intrusive_ptr<Transfer> transfer) {
  // Declared first, so that they go after the lock does.
  std::vector<c10::intrusive_ptr<Transfer>> finished;
  const std::scoped_lock lock(mutex_);
  std::erase_if(kept_, [&](c10::intrusive_ptr<Transfer>& other) {
    if (!other->isCompleted()) return false;
    finished.push_back(std::move(other));
    return true;
  });
  if (!transfer->isCompleted()) kept_.push_back(transfer);
  return transfer;
}

SharedMemoryBackend::Handle SharedMemoryBackend::keep(Ticket ticket,
                                                      std::vector<at::Tensor> tensors) {
  auto transfer = c10::make_intrusive<Transfer>();
  transfer->endpoint = endpoint_;
  transfer->ticket = std::move(ticket);
  transfer->timeout = timeout_;
  transfer->tensors = std::move(tensors);
  return keep(std::move(transfer));
}

SharedMemoryBackend::Handle SharedMemoryBackend::send(std::vector<at::Tensor>& tensors, int peer,
                                                      int tag) {
  if (neighbour_index(peer) < 0) return gloo_->send(tensors, peer, tag);
  return keep(endpoint_->send(neighbour_index(peer), memory_of(tensors), tag), tensors);
}

SharedMemoryBackend::Handle SharedMemoryBackend::recv(std::vector<at::Tensor>& tensors, int peer,
                                                      int tag) {
  if (neighbour_index(peer) < 0) return gloo_->recv(tensors, peer, tag);
  return keep(endpoint_->receive(neighbour_index(peer), memory_of(tensors), tag), tensors);
}

std::function<void()> SharedMemoryBackend::start_bytes(bool sends, int member,
                                                       std::span<std::byte> bytes, int tag,
                                                       std::chrono::milliseconds limit) const {
  const int peer = neighbour_index(member);
  return
      [endpoint = endpoint_, limit = limit == kNoTimeout ? timeout_ : limit,
       ticket = sends ? endpoint_->send(peer, bytes, tag) : endpoint_->receive(peer, bytes, tag)] {
        endpoint->wait(*ticket, limit);
      };
}

SharedMemoryBackend::Handle SharedMemoryBackend::allreduce(std::vector<at::Tensor>& tensors,
                                                           const c10d::AllreduceOptions& options) {
  if (options.reduceOp != c10d::ReduceOp::SUM || !can_sum(tensors.at(0).scalar_type()))
    return gloo_->allreduce(tensors, options);
  memory_of(tensors);
  return sum(tensors[0], tensors[0], {}, 0);
}

SharedMemoryBackend::Handle SharedMemoryBackend::sum(const at::Tensor& input,
                                                     const at::Tensor& output,
                                                     std::vector<Range> pieces, int tag) {
  if (input.scalar_type() == at::kHalf) {
    const at::Tensor wide = borrowed(input).to(at::kFloat);
    const at::Tensor total =
        pieces.empty() ? wide : wide.slice(0, pieces[rank_].begin, pieces[rank_].end);
    Handle work = sum(wide, total, std::move(pieces), tag);
    static_cast<Transfer&>(*work).afterwards = [output, total] { borrowed(output).copy_(total); };
    return work;
  }
  if (!worker_) return keep(sum_on_host(input, output, std::move(pieces), tag), {input, output});
  auto transfer = c10::make_intrusive<Transfer>();
  transfer->tensors = {input, output};
  transfer->task = worker_->run(
      [this, input = borrowed(input), output = borrowed(output), pieces = std::move(pieces), tag] {
        const c10::InferenceMode unrecorded;
        sum_across_hosts(input, output, pieces, tag);
      });
  return keep(std::move(transfer));
}

}  // namespace shardwright
