#include "shardwright/runtime/comm/buffers.h"

#include <ATen/Functions.h>
#include <sys/mman.h>

#include <memory>

namespace shardwright {

// Large blocks often lie in fresh pages. Faulting those in one by one takes about seven times as
// long as in huge pages, and longer than the collective itself.
at::Tensor new_buffer(at::IntArrayRef shape, const at::TensorOptions& options) {
  constexpr size_t kHugePageBytes = 2U << 20U;
  at::Tensor buffer = at::empty(shape, options);
  size_t bytes = buffer.nbytes();
  if (buffer.is_cpu() && bytes >= 2 * kHugePageBytes) {
    void* start = buffer.data_ptr();
    std::align(kHugePageBytes, kHugePageBytes, start, bytes);
    // It is only advice, so a kernel may refuse it.
    madvise(start, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
  }
  return buffer;
}

}  // namespace shardwright
