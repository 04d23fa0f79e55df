#include "shardwright/runtime/sharding/activation_offload.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/tensor/geometry.h"
#include "shardwright/runtime/tensor/impl.h"

namespace shardwright {
namespace {

// How much may be on its way at a time. It keeps a link busy for some milliseconds.
constexpr size_t kMostBytesInTransit = 256U << 20U;

}  // namespace

ActivationOffload::Saved::Saved(const at::Tensor& tensor)
    : restore_([](at::Tensor shard) { return shard; }), device_(local_part_of(tensor).device()) {
  if (const DistributedImpl* impl = distributed_impl(tensor)) {
    restore_ = [layout = impl->distribution(), &mesh = impl->mesh(), device = tensor.device(),
                strides = dense_strides_of(tensor)](at::Tensor shard) {
      return wrap(std::move(shard), layout, mesh, device, strides);
    };
  } else if (!tensor.is_non_overlapping_and_dense()) {
    // The gaps may be what aligns its rows for a kernel.
    restore_ = [strides = tensor.strides().vec()](const at::Tensor& dense) {
      return at::empty_strided(dense.sizes(), strides, dense.options()).copy_(dense);
    };
  }
  // The original may be overwritten, or its buffer emptied, before the copy has read it.
  on_device_ = local_part_of(tensor).detach().clone();
  on_host_ = at::empty_like(on_device_, on_device_.options().device(at::kCPU).pinned_memory(true));
  copy_ = HostCopy(on_host_, on_device_);
}

// The allocator knows only of the current stream.
ActivationOffload::Saved::~Saved() {
  if (on_device_.defined() && copy_.stream()) keep_for_stream(on_device_, *copy_.stream());
}

void ActivationOffload::Saved::start_return() {
  if (on_device_.defined()) return;
  on_device_ = at::empty_like(on_host_, on_host_.options().device(device_).pinned_memory(false));
  copy_ = HostCopy(on_device_, on_host_);
}

void ActivationOffload::limit_leaving(size_t most_bytes) {
  for (; !leaving_.empty() && leaving_bytes_ >= most_bytes; leaving_.pop_front()) {
    Saved& saved = *leaving_.front();
    saved.copy_.wait_on_device();
    saved.on_device_.reset();
    leaving_bytes_ -= saved.on_host_.nbytes();
  }
}

std::shared_ptr<ActivationOffload::Saved> ActivationOffload::save(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  const std::scoped_lock lock(mutex_);
  limit_leaving(kMostBytesInTransit);
  auto saved = std::make_shared<Saved>(tensor);
  saved->previous_ = std::exchange(last_, saved);
  leaving_.push_back(saved);
  leaving_bytes_ += saved->on_host_.nbytes();
  return saved;
}

void ActivationOffload::finish_saving() {
  const std::scoped_lock lock(mutex_);
  limit_leaving(0);
  last_.reset();
}

at::Tensor ActivationOffload::load(Saved& saved) {
  const at::NoGradGuard no_grad;
  const std::scoped_lock lock(mutex_);
  // A forward pass may take gradients itself.
  limit_leaving(0);
  saved.start_return();
  size_t ahead = 0;
  for (auto next = saved.previous_.lock(); next && ahead < kMostBytesInTransit;
       next = next->previous_.lock()) {
    next->start_return();
    // Small ones count for more, which keeps this walk short.
    ahead += std::max(next->on_host_.nbytes(), kMostBytesInTransit / 16);
  }
  saved.copy_.wait_on_device();
  return saved.restore_(std::exchange(saved.on_device_, {}));
}

}  // namespace shardwright
