#include "shardwright/runtime/comm/monitor.h"

#include <c10/util/Exception.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <ctime>
#include <future>
#include <iostream>
#include <list>
#include <mutex>
#include <thread>

#include "shardwright/core/error.h"
#include "shardwright/core/voting/deadlock.h"

namespace shardwright {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds kTick{250};
// A call is posted after this long. A report waits a little longer, so that it has them all.
constexpr milliseconds kPatience{1000};
constexpr milliseconds kGrace = kPatience + 2 * kTick;
constexpr milliseconds kLongWait{120'000};
constexpr milliseconds kWaitWithoutStore{5000};
constexpr milliseconds kStoreLimit = 4 * kGrace;
constexpr milliseconds kLongestMeetingPause{50};

constexpr const char* kDeadlock =
    "its ranks are in different calls, which can never end. If only some ranks read a distributed "
    "tensor or call the model, as in `if rank == 0: print(x.item())`, do that on all ranks, and "
    "print on one.";

// Gives nothing if the store fails, or does not answer.
std::optional<std::string> ask_store(std::function<std::string()> question) {
  std::packaged_task task(std::move(question));
  std::future<std::string> answer = task.get_future();
  std::thread(std::move(task)).detach();
  try {
    if (answer.wait_for(kStoreLimit) == std::future_status::ready) return answer.get();
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return std::nullopt;
}

std::string headline_for(const std::string& cause) {
  return "The job cannot go on: " + cause +
         "\nEvery rank must make the same calls in the same order. The ranks were here:";
}

std::string first_line_of(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace

struct Monitor::State {
  struct Waiting {
    std::string call;
    Clock::time_point since;
    CallMark mark;
    std::thread::id thread;
    // Set once the caller has moved on.
    std::function<bool()> is_done;
    bool has_warned = false;
  };

  // An accelerator finishes its calls in order.
  void forget_finished() {
    while (!waiting.empty() && waiting.front().is_done && waiting.front().is_done())
      waiting.pop_front();
  }

  // Only the thread that trains and the device count as waiting. While another thread waits, as a
  // loader's does, this rank may still come to the call that the others are in.
  std::string progress_while_waiting() const {
    RankProgress progress;
    bool has_device_call = false;
    for (const Waiting& entry : waiting) {
      const auto& [channel, number, tag, members] = entry.mark;
      if (members == nullptr || Clock::now() - entry.since < patience()) continue;
      if (entry.is_done ? !std::exchange(has_device_call, true) : entry.thread == training_thread)
        progress.awaited.push_back({channel, number, tag, as_rank_runs(*members)});
    }
    if (progress.awaited.empty()) return "";
    progress.started = started;
    return encode_progress(progress);
  }

  std::string final_progress() {
    const std::scoped_lock lock(mutex);
    return encode_progress({.started = started, .has_finished = true});
  }

  milliseconds patience() const { return std::min(kPatience, timeout / 4); }

  // In each second, one of the waiting ranks reads all posts.
  bool finds_deadlock() {
    const int64_t second = std::time(nullptr);
    if (std::exchange(last_search, second) == second) return false;
    if (status_board->has_deadlock()) return true;
    if (!status_board->claim(concatenate("search ", second))) return false;
    std::vector<RankProgress> ranks;
    for (const std::string& post : status_board->progress_of_all())
      ranks.push_back(decode_progress(post));
    if (!is_deadlock(ranks)) return false;
    status_board->post_deadlock();
    return true;
  }

  // Returns the report if the job has failed. It throws if the store is gone.
  std::optional<std::string> report_waiting(const std::string& status, const std::string& progress,
                                            Clock::duration waited, bool warns) {
    if (is_reporting) return std::nullopt;
    if (std::exchange(posted, status + progress) != status + progress)
      status_board->post(status, progress);
    if (warns && status_board->claim(status)) {
      std::cerr << concatenate("shardwright: rank ", rank, " has waited for ",
                               std::chrono::duration_cast<std::chrono::seconds>(waited).count(),
                               " seconds, and gives up after ", timeout.count() / 1000, ".",
                               status_board->summary(), "\n");
    }
    if (guards_accelerator && !status.empty() && status_board->has_any_exit())
      return "another rank has failed. The ranks were here:" + status_board->summary();
    if (progress.empty() || !finds_deadlock()) return std::nullopt;
    if (guards_accelerator)
      return concatenate(kDeadlock, " The ranks were here:", status_board->summary());
    is_deadlocked = true;
    const std::scoped_lock lock(abort_mutex);
    if (abort) std::exchange(abort, {})();
    return std::nullopt;
  }

  void patrol() {
    bool has_store = true;
    std::unique_lock lock(mutex);
    while (!wake.wait_for(lock, kTick, [&] { return has_ended.load(); })) {
      forget_finished();
      const auto waited =
          waiting.empty() ? Clock::duration{} : Clock::now() - waiting.front().since;
      const std::string status = waited > patience() ? "in " + waiting.front().call : "";
      const std::string progress = progress_while_waiting();
      // On an accelerator the backend ends the process at the time-out, so this is the only report.
      const bool warns = waited > std::clamp(timeout / 2, kGrace, kLongWait) &&
                         !std::exchange(waiting.front().has_warned, true);
      lock.unlock();
      std::optional<std::string> failure;
      try {
        if (has_store) failure = report_waiting(status, progress, waited, warns);
      } catch (const std::exception&) {
        has_store = false;
      }
      if (failure && guards_accelerator) std::this_thread::sleep_for(lingering.load());
      if (!has_store && waited > kWaitWithoutStore)
        failure = concatenate("the rank that held its store is gone, and this one waits ", status);
      lock.lock();
      // A call that has failed by itself raises its own report.
      if (failure && guards_accelerator && !has_ended && !is_reporting) {
        std::cerr << concatenate("shardwright: rank ", rank,
                                 " ends. The job cannot go on: ", *failure, "\n");
        // The first rank may host the store, in which the others are still making their reports.
        if (rank == 0) std::this_thread::sleep_for(kGrace + kTick);
        std::_Exit(1);
      }
    }
  }

  // The first reason stays.
  void end(const std::string& reason) {
    const std::scoped_lock lock(mutex);
    if (!has_ended.exchange(true) || ending.empty()) ending = reason;
    waiting.remove_if([](const Waiting& entry) { return static_cast<bool>(entry.is_done); });
    wake.notify_all();
  }

  int rank = 0;
  std::shared_ptr<StatusBoard> status_board;
  milliseconds timeout{};
  std::thread::id training_thread = std::this_thread::get_id();
  pid_t process = getpid();

  std::mutex abort_mutex;
  std::function<void()> abort;

  std::mutex mutex;
  std::condition_variable wake;
  std::list<Waiting> waiting;
  std::map<uint64_t, StartedCalls> started;
  std::atomic<bool> is_deadlocked = false;
  std::atomic<bool> has_ended = false;
  std::atomic<bool> guards_accelerator = false;
  std::atomic<bool> is_reporting = false;
  std::atomic<milliseconds> lingering{};
  std::string posted;
  int64_t last_search = 0;
  std::string ending;
};

Monitor::Monitor(int rank, std::shared_ptr<StatusBoard> status_board, milliseconds timeout,
                 std::function<void()> abort)
    : state_(std::make_shared<State>()) {
  state_->rank = rank;
  state_->status_board = std::move(status_board);
  state_->timeout = timeout;
  state_->abort = std::move(abort);
  if (!state_->status_board) return;
  std::thread([state = state_] {
    try {
      state->patrol();
    } catch (const std::exception&) {
      // The device has failed, which its next use raises.
      return;
    }
  }).detach();
}

Monitor::~Monitor() { close(); }

void Monitor::close() {
  // A forked child has this object, but is not the rank.
  if (state_->process != getpid()) return;
  const bool has_ended = state_->has_ended;
  state_->end("this mesh belongs to a process group that has been destroyed; make a new mesh");
  if (state_->status_board && !has_ended) {
    ask_store([status_board = state_->status_board, progress = state_->final_progress()] {
      status_board->post("", progress);
      return progress;
    });
  }
  const std::scoped_lock lock(state_->abort_mutex);
  state_->abort = nullptr;
}

CallMark Monitor::mark(uint64_t channel, const std::vector<int>& members, int tag) const {
  const std::scoped_lock lock(state_->mutex);
  return {channel, state_->started[channel].add(tag), tag, &members};
}

void Monitor::meet(const CallMark& mark) const {
  if (!state_->status_board) return;
  const std::string place = std::to_string(mark.channel);
  const Clock::time_point start = Clock::now();
  for (int added = 1;
       state_->status_board->count_arrivals(place, added) < std::ssize(*mark.members); added = 0) {
    const Clock::duration waited = Clock::now() - start;
    if (state_->is_deadlocked || waited > state_->timeout) {
      throw std::runtime_error(
          concatenate("Timed out waiting ", state_->timeout.count(), "ms for the other members"));
    }
    std::this_thread::sleep_for(
        std::clamp<Clock::duration>(waited / 4, milliseconds(1), kLongestMeetingPause));
  }
}

bool Monitor::has_ended() const { return state_->has_ended; }

void Monitor::guard_accelerator() const { state_->guards_accelerator = true; }

bool Monitor::guards_accelerator() const { return state_->guards_accelerator; }

void Monitor::set_lingering(milliseconds time) const { state_->lingering = time; }

void Monitor::expect_alive() const {
  if (!state_->has_ended) return;
  const std::scoped_lock lock(state_->mutex);
  TORCH_CHECK_WITH(DistBackendError, false, state_->ending);
}

void Monitor::watch(const std::string& call, const std::function<void()>& wait,
                    std::function<bool()> is_done, const CallMark& mark) const {
  expect_alive();
  std::unique_lock lock(state_->mutex);
  state_->forget_finished();
  const auto entry = state_->waiting.insert(state_->waiting.end(),
                                            {call, Clock::now(), mark, std::this_thread::get_id()});
  lock.unlock();
  try {
    wait();
  } catch (const std::exception& error) {
    state_->is_reporting = true;
    // The caller's list of members may not outlive the error.
    lock.lock();
    entry->mark = {};
    lock.unlock();
    const std::string cause =
        concatenate("a call failed on rank ", state_->rank, " (", first_line_of(error), ").");
    const auto report = ask_store([status_board = state_->status_board, call, cause] {
      TORCH_CHECK(status_board, "no store");
      status_board->post_exit("in " + call);
      return status_board->agree_on_report(
          headline_for(status_board->has_deadlock() ? kDeadlock : cause), kGrace);
    });
    state_->end(report.value_or(headline_for(cause) + list_by_rank({state_->rank}, {"in " + call}) +
                                "\n  the others: unknown, because the job's store is gone too"));
    expect_alive();
  }
  lock.lock();
  if (is_done) {
    entry->is_done = std::move(is_done);
  } else {
    state_->waiting.erase(entry);
  }
}

void Monitor::post_exit(const std::string& reason) const {
  if (!state_->status_board || state_->has_ended) return;
  state_->end(reason);
  ask_store([status_board = state_->status_board, reason, progress = state_->final_progress()] {
    status_board->post_exit(reason, progress);
    return reason;
  });
}

}  // namespace shardwright
