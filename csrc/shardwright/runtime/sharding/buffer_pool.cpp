#include "shardwright/runtime/sharding/buffer_pool.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/buffers.h"

namespace shardwright {
namespace {

// What a block's backward pass hands to the next: its weights, its gradient and the shares
// received.
constexpr size_t kMostSpares = 3;
// Smaller buffers are as cheap to allocate, and would push out the ones that matter.
constexpr size_t kLeastPooledBytes = 1U << 16U;

at::DataPtr take_memory(const at::Tensor& buffer) {
  c10::StorageImpl& storage = *buffer.storage().unsafeGetStorageImpl();
  storage.set_nbytes(0);
  return storage.set_data_ptr(at::DataPtr(nullptr, buffer.device()));
}

void give_memory(const at::Tensor& buffer, at::DataPtr memory) {
  c10::StorageImpl& storage = *buffer.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(buffer.nbytes());
}

}  // namespace

at::Tensor BufferPool::make_hollow(int64_t count, const at::TensorOptions& options) {
  at::Tensor buffer = at::empty({count}, options);
  take_memory(buffer);
  return buffer;
}

void BufferPool::fill(const at::Tensor& buffer) {
  if (!is_hollow(buffer)) return;
  const size_t bytes = buffer.nbytes();
  const auto spare = std::ranges::find_if(spares_, [&](const Spare& one) {
    return one.bytes == bytes && one.memory.device() == buffer.device();
  });
  at::DataPtr memory;
  if (spare != spares_.end()) {
    memory = std::move(spare->memory);
    spares_.erase(spare);
  } else {
    // Spares of other sizes make room for at least as much, so that they never add to the peak.
    for (size_t freed = 0; freed < bytes && bytes >= kLeastPooledBytes && !spares_.empty();
         spares_.erase(spares_.begin())) {
      freed += spares_.front().bytes;
    }
    memory = take_memory(new_buffer(buffer.sizes(), buffer.options()));
  }
  give_memory(buffer, std::move(memory));
}

bool BufferPool::take_over(const at::Tensor& buffer, const at::Tensor& donor) {
  // Memory that cannot be resized is somebody else's, such as NumPy's.
  const bool fits = is_hollow(buffer) && donor.dtype() == buffer.dtype() &&
                    donor.device() == buffer.device() && donor.numel() == buffer.numel() &&
                    donor.is_contiguous() && !donor.is_conj() && !donor.is_neg() &&
                    donor.storage().nbytes() == buffer.nbytes() && donor.storage().resizable();
  if (fits) give_memory(buffer, take_memory(donor));
  return fits;
}

void BufferPool::empty(const at::Tensor& buffer) {
  if (is_hollow(buffer)) return;
  Spare spare{take_memory(buffer), buffer.nbytes()};
  if (spare.bytes < kLeastPooledBytes) return;
  if (spares_.size() == kMostSpares) spares_.erase(spares_.begin());
  spares_.push_back(std::move(spare));
}

}  // namespace shardwright
