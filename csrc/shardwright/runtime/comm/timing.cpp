#include "shardwright/runtime/comm/timing.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/graph_task.h>

#include <chrono>
#include <list>
#include <mutex>
#include <thread>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// torch has renamed it.
constexpr auto kTimed = static_cast<c10::EventFlag>(1);

}  // namespace

class Moment {
 public:
  explicit Moment(c10::Device device) {
    if (device.is_cpu()) return;
    event_.emplace(device.type(), kTimed)
        .record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  double seconds_until(const Moment& later) const {
    if (!event_ || !later.event_) return std::chrono::duration<double>(later.time_ - time_).count();
    later.event_->synchronize();
    return event_->elapsedTime(*later.event_) / 1000;
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
  std::optional<c10::Event> event_;
};

namespace {

struct Interval {
  double WaitLedger::Seconds::* account;
  Moment begin;
  Moment end;
};

struct Book {
  std::atomic<bool> is_open = false;
  std::mutex mutex;
  std::thread::id thread;
  c10::Device device = c10::kCPU;
  std::list<Interval> intervals;
};

Book& the_book() {
  static auto* const book = new Book();
  return *book;
}

thread_local bool has_open_entry = false;

}  // namespace

ProfileRange::ProfileRange(std::string_view name, std::string_view detail) {
  if (record_.isActive())
    record_.before(concatenate("shardwright::", name, detail.empty() ? "" : " ", detail));
}

WaitLedger::WaitLedger(c10::Device device) {
  Book& book = the_book();
  const std::scoped_lock lock(book.mutex);
  if (book.is_open.exchange(true)) fail("another ledger of waits is open");
  book.thread = std::this_thread::get_id();
  book.device = device;
  book.intervals.clear();
}

WaitLedger::~WaitLedger() { the_book().is_open = false; }

WaitLedger::Seconds WaitLedger::seconds() const {
  const std::scoped_lock lock(the_book().mutex);
  Seconds seconds;
  for (const auto& [account, begin, end] : the_book().intervals)
    seconds.*account += begin.seconds_until(end);
  return seconds;
}

struct WaitLedger::Entry::Open {
  double Seconds::* account;
  Moment begin;
};

WaitLedger::Entry::Entry(double Seconds::* account) {
  Book& book = the_book();
  if (!book.is_open || has_open_entry) return;
  const std::scoped_lock lock(book.mutex);
  // A loader's or a checkpoint's thread holds up nobody.
  if (book.thread != std::this_thread::get_id() &&
      torch::autograd::get_current_graph_task_id() == -1)
    return;
  open_ = std::make_unique<Open>(account, Moment(book.device));
  has_open_entry = true;
}

WaitLedger::Entry::~Entry() {
  if (!open_) return;
  has_open_entry = false;
  Book& book = the_book();
  const std::scoped_lock lock(book.mutex);
  book.intervals.push_back({open_->account, std::move(open_->begin), Moment(book.device)});
}

}  // namespace shardwright
