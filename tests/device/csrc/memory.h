#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "stream.h"

// Memory belongs to the stream that allocated it, as under CUDA's caching allocator. Each
// allocation remembers its uses, so that a race is found whether or not it has done harm this time.

namespace simulator {

c10::DeviceAllocator& device_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* data);

// Tensor.record_stream: the memory may be freed while `stream` uses it.
void record_stream(const c10::DataPtr& memory, Stream& stream);

struct Allocation;

// One kernel, copy or collective, with the memory that it uses.
class Launch {
 public:
  enum class Access : uint8_t { kRead, kWrite };

  Launch(std::string name, Stream& stream) : name_(std::move(name)), stream_(stream) {}

  // A CPU tensor on the same memory, for the task. It does not keep `tensor` from being freed.
  // Raises if nothing orders this use after another stream's.
  at::Tensor use(const at::Tensor& tensor, Access access);
  void enqueue(std::function<void()> task);

 private:
  std::string name_;
  Stream& stream_;
  std::vector<std::shared_ptr<Allocation>> allocations_;
};

}  // namespace simulator
