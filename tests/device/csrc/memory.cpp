#include "memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <set>

namespace simulator {

struct Allocation {
  struct Use {
    std::string name;
    size_t stream = 0;
    // How many tasks of that stream must have run for this to be over.
    uint64_t count = 0;
    size_t begin = 0;
    size_t end = 0;
    bool writes = false;
  };

  // Every floating-point type reads these bytes as NaN.
  void poison() const { std::memset(data.get(), 0xFF, bytes); }

  std::unique_ptr<void, void (*)(void*)> data{nullptr, c10::free_cpu};
  size_t bytes = 0;
  // Null for pinned memory, whose allocator waits for the streams by itself.
  Stream* owner = nullptr;
  std::vector<Use> uses;
  std::set<Stream*> recorded_streams;
  std::atomic<bool> was_freed_early = false;
};

namespace {

struct Heap {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Allocation>> allocations;
  c10::CachingAllocator::Stat device_bytes;

  // Null unless one holds `data`. The caller holds the mutex.
  std::shared_ptr<Allocation> find(const void* data) const {
    const auto next = allocations.upper_bound(data);
    if (next == allocations.begin()) return nullptr;
    const auto& [begin, allocation] = *std::prev(next);
    return data < static_cast<const char*>(begin) + allocation->bytes ? allocation : nullptr;
  }
};

Heap& heap() {
  static auto* const state = new Heap();
  return *state;
}

void release(void* data) {
  const std::scoped_lock lock(heap().mutex);
  const std::shared_ptr<Allocation> allocation = heap().allocations.extract(data).mapped();
  if (allocation->owner == nullptr) return;
  heap().device_bytes.decrease(allocation->bytes);
  // The owner's next task may be given this memory.
  Clock clock = allocation->owner->mark().clock;
  for (Stream* stream : allocation->recorded_streams) clock.join(stream->mark().clock);
  for (const Allocation::Use& use : allocation->uses) {
    if (use.count <= clock.at(use.stream)) continue;
    allocation->was_freed_early = true;
    report_fault("memory was freed while " + use.name + " on another stream still needed it");
  }
}

c10::DataPtr allocate_on(c10::Device device, size_t bytes) {
  if (bytes == 0) return {nullptr, device};
  const auto allocation = std::make_shared<Allocation>();
  allocation->data.reset(c10::alloc_cpu(bytes));
  allocation->bytes = bytes;
  allocation->poison();
  const std::scoped_lock lock(heap().mutex);
  if (!device.is_cpu()) {
    Stream& owner = *(allocation->owner = &Stream::current(device));
    allocation->uses.push_back({"the memory's previous user", owner.id(),
                                owner.mark().clock.at(owner.id()), 0, bytes, true});
    heap().device_bytes.increase(bytes);
  }
  void* const data = allocation->data.get();
  heap().allocations[data] = allocation;
  return {data, data, release, device};
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(resolved(kType), bytes); }
  void copy_data(void* /*target*/, const void* /*source*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the host cannot copy the simulated device's memory");
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory, Stream::of(stream));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    const std::scoped_lock lock(heap().mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = heap().device_bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}
  void resetPeakStats(c10::DeviceIndex /*device*/) override {
    const std::scoped_lock lock(heap().mutex);
    heap().device_bytes.reset_peak();
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(c10::kCPU, bytes); }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

void note_use(Allocation& allocation, const Allocation::Use& use, const Clock& clock) {
  const Clock host = host_clock();
  for (const Allocation::Use& earlier : allocation.uses) {
    const bool conflicts =
        (use.writes || earlier.writes) && use.begin < earlier.end && earlier.begin < use.end;
    TORCH_CHECK(
        !conflicts || earlier.stream == use.stream || earlier.count <= clock.at(earlier.stream),
        "simulated device: ", use.name, use.writes ? " writes" : " reads",
        " memory without waiting for ", earlier.name, " on another stream");
  }
  std::erase_if(allocation.uses, [&](const Allocation::Use& earlier) {
    const bool is_replaced = use.begin <= earlier.begin && earlier.end <= use.end &&
                             (use.writes || (!earlier.writes && earlier.stream == use.stream));
    return is_replaced || earlier.count <= host.at(earlier.stream);
  });
  allocation.uses.push_back(use);
}

}  // namespace

c10::DeviceAllocator& device_allocator() {
  static auto* const allocator = new DeviceAllocator();
  return *allocator;
}

c10::Allocator& pinned_allocator() {
  static auto* const allocator = new PinnedAllocator();
  return *allocator;
}

bool is_pinned(const void* data) {
  const std::scoped_lock lock(heap().mutex);
  const std::shared_ptr<Allocation> allocation = heap().find(data);
  return allocation && allocation->owner == nullptr;
}

void record_stream(const c10::DataPtr& memory, Stream& stream) {
  const std::scoped_lock lock(heap().mutex);
  if (const auto allocation = heap().find(memory.get()))
    allocation->recorded_streams.insert(&stream);
}

at::Tensor Launch::use(const at::Tensor& tensor, Access access) {
  void* const data = tensor.numel() > 0 ? tensor.data_ptr() : nullptr;
  if (tensor.numel() > 0) {
    const std::scoped_lock lock(heap().mutex);
    const std::shared_ptr<Allocation> allocation = heap().find(data);
    TORCH_CHECK(allocation, "simulated device: ", name_, " uses a tensor that has no memory");
    const size_t begin = static_cast<char*>(data) - static_cast<char*>(allocation->data.get());
    const size_t bytes =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    const Clock clock = stream_.mark().clock;
    note_use(*allocation,
             {name_, stream_.id(), clock.at(stream_.id()) + 1, begin, begin + bytes,
              access == Access::kWrite},
             clock);
    allocations_.push_back(allocation);
  }
  at::Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void Launch::enqueue(std::function<void()> task) {
  stream_.enqueue([task = std::move(task), allocations = std::move(allocations_)] {
    for (const auto& allocation : allocations) {
      if (allocation->was_freed_early) allocation->poison();
    }
    task();
  });
}

}  // namespace simulator
