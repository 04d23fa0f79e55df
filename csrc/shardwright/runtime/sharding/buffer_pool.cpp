#include "shardwright/runtime/sharding/buffer_pool.h"

#include <ATen/Functions.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "shardwright/runtime/comm/buffers.h"

namespace shardwright {
namespace {

// What a block's backward pass hands to the next: its weights, its gradient and the shares
// received.
constexpr size_t kMostSpares = 3;
// Smaller buffers are as cheap to allocate, and would push out the ones that matter.
constexpr size_t kLeastPooledBytes = 1U << 16U;

// Has a storage without memory explain itself to whoever reads it. It keeps its size for that, or a
// view would fail first. Older releases of torch cannot take the message back, and get none.
void bar_reading(auto& storage, size_t bytes) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    storage.set_nbytes(bytes);
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
        "a sharded weight is read while it is not gathered. Clone a view of it that outlives its "
        "module's call. A backward pass from a tensor that a module has only stored must also "
        "pass through that module's output, or a later one, and the output of the call that "
        "stored it must be kept: return the tensor instead.");
  }
}

void allow_reading(auto& storage) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); })
    storage.clear_data_ptr_access_error_msg_();
}

at::DataPtr take_memory(const at::Tensor& buffer) {
  c10::StorageImpl& storage = *buffer.storage().unsafeGetStorageImpl();
  storage.set_nbytes(0);
  return storage.set_data_ptr(at::DataPtr(nullptr, buffer.device()));
}

void give_memory(const at::Tensor& buffer, at::DataPtr memory) {
  c10::StorageImpl& storage = *buffer.storage().unsafeGetStorageImpl();
  allow_reading(storage);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(buffer.nbytes());
}

}  // namespace

at::Tensor BufferPool::make_hollow(int64_t count, const at::TensorOptions& options) {
  at::Tensor buffer = at::empty({0}, options);
  take_memory(buffer);
  buffer.unsafeGetTensorImpl()->set_sizes_contiguous({count});
  return buffer;
}

bool BufferPool::is_hollow(const at::Tensor& buffer) {
  return buffer.numel() > 0 &&
         buffer.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() == nullptr;
}

void BufferPool::fill(const at::Tensor& buffer) {
  if (!is_hollow(buffer)) return;
  const size_t bytes = buffer.nbytes();
  const auto spare = std::ranges::find_if(spares_, [&](const Spare& candidate) {
    return candidate.bytes == bytes && candidate.memory.device() == buffer.device();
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

// The backward pass frees activations as fast as it makes gradients, but glibc can rarely fit one
// into the other's holes, and would keep both. Beside large blocks, the page faults that follow
// cost little. An embedding and a head alone are not worth them.
void BufferPool::note_reduction_of([[maybe_unused]] const at::Tensor& whole_gradient) {
#ifdef __GLIBC__
  constexpr size_t kLargeUnitBytes = 48U << 20U;
  if (whole_gradient.is_cpu() && whole_gradient.nbytes() >= kLargeUnitBytes &&
      ++large_reduction_count_ > 2) {
    malloc_trim(0);
  }
#endif
}

void BufferPool::empty(const at::Tensor& buffer) {
  // A buffer without elements is never filled, so it must stay readable.
  if (buffer.numel() == 0 || is_hollow(buffer)) return;
  Spare spare{take_memory(buffer), buffer.nbytes()};
  bar_reading(*buffer.storage().unsafeGetStorageImpl(), spare.bytes);
  if (spare.bytes < kLeastPooledBytes) return;
  if (spares_.size() == kMostSpares) spares_.erase(spares_.begin());
  spares_.push_back(std::move(spare));
}

}  // namespace shardwright
