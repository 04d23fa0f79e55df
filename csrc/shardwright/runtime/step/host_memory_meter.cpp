#include "shardwright/runtime/step/host_memory_meter.h"

#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <unordered_map>

namespace shardwright {
namespace {

class CountingAllocator final : public c10::Allocator {
 public:
  // Tensors point to their allocator, and may outlive everything else.
  static CountingAllocator& instance() {
    static auto* const counting = new CountingAllocator();
    return *counting;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* const data = usual_->raw_allocate(bytes);
    const std::scoped_lock lock(mutex_);
    if (is_counting_ && data != nullptr) {
      sizes_[data] = static_cast<int64_t>(bytes);
      peak_ = std::max(peak_, live_ += sizes_[data]);
    }
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  void set_counting(bool is_counting) {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(!(is_counting && is_counting_), "the host's memory is being counted already");
    is_counting_ = is_counting;
    sizes_.clear();
    live_ = peak_ = 0;
    c10::SetCPUAllocator(is_counting ? this : usual_);
  }

  int64_t take_peak() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(peak_, live_);
  }

 private:
  static void release(void* data) {
    CountingAllocator& self = instance();
    {
      const std::scoped_lock lock(self.mutex_);
      if (const auto known = self.sizes_.extract(data)) self.live_ -= known.mapped();
    }
    self.usual_->raw_deallocate(data);
  }

  c10::Allocator* usual_ = c10::GetCPUAllocator();
  std::mutex mutex_;
  bool is_counting_ = false;
  std::unordered_map<void*, int64_t> sizes_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
};

}  // namespace

HostMemoryMeter::HostMemoryMeter() { CountingAllocator::instance().set_counting(true); }

HostMemoryMeter::~HostMemoryMeter() { CountingAllocator::instance().set_counting(false); }

int64_t HostMemoryMeter::take_peak() { return CountingAllocator::instance().take_peak(); }

}  // namespace shardwright
