// What torch asks of an accelerator besides kernels.

#include <ATen/Functions.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"
#include "plug_in.h"

namespace simulator {
namespace {

// A seed and an offset, like CUDA's.
struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::Device own)
      : GeneratorImpl(own, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return state[0] = c10::detail::getNonDeterministicRandom(); }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state[1] = offset;
  }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state), "this is not the state of a simulated generator");
    std::memcpy(state.data(), bytes.data(), sizeof(state));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor bytes = at::detail::empty_cpu({sizeof(state)}, at::kByte);
    std::memcpy(bytes.data_ptr(), state.data(), sizeof(state));
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* const copy = new Generator(device());
    copy->state = state;
    return copy;
  }

  std::array<uint64_t, 2> state{c10::default_rng_seed_val, 0};
};

struct Event {
  Mark mark;
  // Only if it was made for timing.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

Event& event_at(void* event) { return *static_cast<Event*>(event); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return resolved(kType); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device(), resolved(device).index())};
  }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device() = device.index();
  }

  c10::Stream getStream(c10::Device device) const override {
    return Stream::current(device).handle();
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolved(device));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return Stream::create(resolved(device).index()).handle();
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    Stream::make_current(stream);
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    return Stream::is_reached(Stream::of(stream).mark());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    host_wait(Stream::of(stream).mark(), HostWait::kSynchronize);
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    Stream& current = Stream::current({kType, device});
    for (Stream* stream : Stream::all_on(current.handle().device_index()))
      current.wait_for(stream->mark());
    host_wait(current.mark(), HostWait::kSynchronize);
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    if (omission() != Omission::kRecordStream) record_stream(memory, Stream::of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    if (*event == nullptr) *event = new Event();
    Event& own = event_at(*event);
    if ((static_cast<unsigned>(flag) & 1U) != 0) {
      own.time = std::make_shared<std::chrono::steady_clock::time_point>();
      Stream::of(stream).enqueue([time = own.time] { *time = std::chrono::steady_clock::now(); });
    }
    own.mark = Stream::of(stream).mark();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) Stream::of(stream).wait_for(event_at(event).mark);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || Stream::is_reached(event_at(event).mark);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) host_wait(event_at(event).mark, HostWait::kSynchronize);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*device*/) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "both events must have been reached");
    TORCH_CHECK(event_at(first).time && event_at(second).time, "both events must be for timing");
    return std::chrono::duration<double, std::milli>(*event_at(second).time - *event_at(first).time)
        .count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return Guard().exchangeDevice({kType, device}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(resolved({kType, device}));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    const auto as_tensor = [](const c10::Storage& own, size_t count) {
      return at::empty({0}, at::dtype(at::kByte).device(own.device()))
          .set_(own, 0, {static_cast<int64_t>(count)}, {1});
    };
    const c10::DeviceGuard guard(storage.device());
    const c10::Storage resized(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                               &device_allocator());
    if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0)
      as_tensor(resized, kept).copy_(as_tensor(storage, kept));
    storage.set_data_ptr_noswap(resized.set_data_ptr({nullptr, storage.device()}));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* const generators = [] {
    auto* const made = new std::vector<at::Generator>();
    for (c10::DeviceIndex index = 0; index < kDeviceCount; ++index)
      made->push_back(at::make_generator<Generator>(c10::Device(kType, index)));
    return made;
  }();
  return generators->at(resolved({kType, device}).index());
}

void register_runtime() {
  static const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard());
  c10::SetAllocator(kType, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
}

}  // namespace simulator
