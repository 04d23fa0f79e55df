#include "stream.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <array>
#include <atomic>
#include <thread>

namespace simulator {
namespace {

// CUDA too blocks a host that is this far ahead.
constexpr uint64_t kLongestQueue = 1024;
constexpr int kSideStreamLagFactor = 4;

struct Shared {
  std::mutex mutex;
  Clock host;
  std::array<int64_t, 3> host_waits{};
  std::string fault;
  std::chrono::milliseconds lag{10};
};

// Never destroyed, because the streams' threads outlive main.
Shared& shared() {
  static auto* const state = new Shared();
  return *state;
}

// Null for the default one.
thread_local std::array<Stream*, kDeviceCount> current_streams{};

}  // namespace

void Clock::advance(size_t stream, uint64_t count) {
  counts_.resize(std::max(counts_.size(), stream + 1));
  counts_[stream] = std::max(counts_[stream], count);
}

void Clock::join(const Clock& other) {
  for (size_t stream = 0; stream < other.counts_.size(); ++stream)
    advance(stream, other.counts_[stream]);
}

std::vector<Stream*>& Stream::all() {
  static auto* const streams = [] {
    auto* const defaults = new std::vector<Stream*>();
    for (c10::DeviceIndex device = 0; device < kDeviceCount; ++device)
      defaults->push_back(new Stream(defaults->size(), device));
    return defaults;
  }();
  return *streams;
}

Stream& Stream::create(c10::DeviceIndex device) {
  const std::scoped_lock lock(shared().mutex);
  return *all().emplace_back(new Stream(all().size(), device));
}

Stream& Stream::of(const c10::Stream& handle) {
  const std::scoped_lock lock(shared().mutex);
  return *all().at(handle.id() == 0 ? resolved(handle.device()).index() : handle.id());
}

Stream& Stream::current(c10::Device device) {
  Stream* const chosen = current_streams.at(resolved(device).index());
  return chosen != nullptr ? *chosen : of(c10::Stream(c10::Stream::DEFAULT, device));
}

void Stream::make_current(const c10::Stream& handle) {
  current_streams.at(handle.device_index()) = &of(handle);
}

std::vector<Stream*> Stream::all_on(c10::DeviceIndex device) {
  const std::scoped_lock lock(shared().mutex);
  std::vector<Stream*> streams = all();
  std::erase_if(streams, [&](const Stream* stream) { return stream->device_ != device; });
  return streams;
}

c10::Stream Stream::handle() const {
  const auto id = static_cast<c10::StreamId>(id_);
  return c10::Stream(c10::Stream::UNSAFE, {kType, device_}, id < kDeviceCount ? 0 : id);
}

void Stream::enqueue(std::function<void()> task) {
  std::unique_lock lock(shared().mutex);
  if (clock_.at(id_) == 0) std::thread([this] { serve(); }).detach();
  clock_.advance(id_, clock_.at(id_) + 1);
  const auto lag = shared().lag * (handle().id() == 0 ? 1 : kSideStreamLagFactor);
  tasks_.push_back({std::move(task), std::chrono::steady_clock::now() + lag});
  if (tasks_.size() == 1) has_work_.notify_one();
  has_progressed_.wait(lock, [&] { return tasks_.size() < kLongestQueue; });
}

Mark Stream::mark() {
  const std::scoped_lock lock(shared().mutex);
  clock_.join(shared().host);
  return {this, clock_};
}

void Stream::wait_for(const Mark& mark) {
  if (mark.stream == this) return;
  enqueue([mark] { run_until(mark); });
  const std::scoped_lock lock(shared().mutex);
  clock_.join(mark.clock);
}

bool Stream::is_reached(const Mark& mark) {
  const std::scoped_lock lock(shared().mutex);
  return mark.stream->done_ >= mark.clock.at(mark.stream->id_);
}

void Stream::run_until(const Mark& mark) {
  Stream& stream = *mark.stream;
  const uint64_t count = mark.clock.at(stream.id_);
  std::unique_lock lock(shared().mutex);
  stream.awaited_ = std::max(stream.awaited_, count);
  stream.has_work_.notify_one();
  stream.has_progressed_.wait(lock, [&] { return stream.done_ >= count; });
}

void Stream::serve() {
  at::init_num_threads();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::unique_lock lock(shared().mutex);
  while (true) {
    has_work_.wait(lock, [&] { return !tasks_.empty(); });
    has_work_.wait_until(lock, tasks_.front().due, [&] { return awaited_ > done_; });
    std::function<void()> task = std::move(tasks_.front().run);
    lock.unlock();
    try {
      std::exchange(task, {})();
    } catch (const c10::Error& error) {
      report_fault(error.what_without_backtrace());
    } catch (const std::exception& error) {
      report_fault(error.what());
    }
    lock.lock();
    tasks_.pop_front();
    ++done_;
    has_progressed_.notify_all();
  }
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex device = 0;
  return device;
}

c10::Device resolved(c10::Device device) {
  TORCH_CHECK(device.type() == kType && device.index() < kDeviceCount, "there is no ", device);
  return {kType, device.has_index() ? device.index() : current_device()};
}

void host_wait(const Mark& mark, HostWait reason) {
  Stream::run_until(mark);
  const std::scoped_lock lock(shared().mutex);
  shared().host.join(mark.clock);
  ++shared().host_waits.at(static_cast<size_t>(reason));
  const std::string fault = std::exchange(shared().fault, {});
  TORCH_CHECK(fault.empty(), "simulated device: ", fault);
}

int64_t host_wait_count(HostWait reason) {
  const std::scoped_lock lock(shared().mutex);
  return shared().host_waits.at(static_cast<size_t>(reason));
}

Clock host_clock() {
  const std::scoped_lock lock(shared().mutex);
  return shared().host;
}

void report_fault(const std::string& text) {
  const std::scoped_lock lock(shared().mutex);
  if (shared().fault.empty()) shared().fault = text;
}

std::atomic<Omission>& omission() {
  static std::atomic<Omission> planted = Omission::kNothing;
  return planted;
}

std::chrono::milliseconds set_lag(std::chrono::milliseconds lag) {
  const std::scoped_lock lock(shared().mutex);
  return std::exchange(shared().lag, lag);
}

}  // namespace simulator
