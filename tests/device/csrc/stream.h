#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace simulator {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDeviceCount = 8;

// A vector clock: by stream, how many of its tasks are sure to have run.
class Clock {
 public:
  uint64_t at(size_t stream) const { return stream < counts_.size() ? counts_[stream] : 0; }
  void advance(size_t stream, uint64_t count);
  void join(const Clock& other);

 private:
  std::vector<uint64_t> counts_;
};

class Stream;

// A point in a stream, with all that comes before it.
struct Mark {
  Stream* stream = nullptr;
  Clock clock;
};

// A queue of tasks with a thread of its own. A task runs late, unless something waits for it.
class Stream {
 public:
  // Streams live as long as the process. The first ones are the devices' default streams.
  static Stream& create(c10::DeviceIndex device);
  static Stream& of(const c10::Stream& handle);
  // Of the calling thread, as on CUDA.
  static Stream& current(c10::Device device);
  static void make_current(const c10::Stream& handle);
  static std::vector<Stream*> all_on(c10::DeviceIndex device);

  size_t id() const { return id_; }
  c10::Stream handle() const;

  void enqueue(std::function<void()> task);
  // After all that has been enqueued, and all that the host has waited for.
  Mark mark();
  // Later tasks run after `mark`.
  void wait_for(const Mark& mark);
  static bool is_reached(const Mark& mark);
  // Blocks the calling thread, but orders nothing.
  static void run_until(const Mark& mark);

 private:
  struct Task {
    std::function<void()> run;
    std::chrono::steady_clock::time_point due;
  };

  Stream(size_t id, c10::DeviceIndex device) : id_(id), device_(device) {}
  static std::vector<Stream*>& all();
  void serve();

  size_t id_;
  c10::DeviceIndex device_;
  std::deque<Task> tasks_;
  Clock clock_;
  uint64_t done_ = 0;
  uint64_t awaited_ = 0;
  std::condition_variable has_work_;
  std::condition_variable has_progressed_;
};

c10::DeviceIndex& current_device();
// Gives a device without an index the current one.
c10::Device resolved(c10::Device device);

// Why the host has waited for the device.
enum class HostWait : uint8_t { kRead, kUpload, kSynchronize };

// Blocks the host, counts that, and raises any fault.
void host_wait(const Mark& mark, HostWait reason);
int64_t host_wait_count(HostWait reason);
Clock host_clock();

// For what cannot raise where it happens. The host's next wait does.
void report_fault(const std::string& text);

// A planted fault: the device acts as if its callers had left these calls out.
enum class Omission : uint8_t { kNothing, kWaitsForCollectives, kRecordStream };
std::atomic<Omission>& omission();

// How long the default streams leave a task alone. Other streams are later still. Returns the
// lag that held before.
std::chrono::milliseconds set_lag(std::chrono::milliseconds lag);

}  // namespace simulator
