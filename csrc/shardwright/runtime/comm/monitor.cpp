#include "shardwright/runtime/comm/monitor.h"

#include <c10/util/Exception.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <future>
#include <iostream>
#include <list>
#include <mutex>
#include <thread>

#include "shardwright/core/error.h"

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

std::string first_line_of(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace

struct Monitor::State {
  struct Waiting {
    std::string call;
    Clock::time_point since;
    // Set once the caller has moved on.
    std::function<bool()> is_done;
    bool has_warned = false;
  };

  // An accelerator finishes its calls in order.
  void forget_finished() {
    while (!waiting.empty() && waiting.front().is_done && waiting.front().is_done())
      waiting.pop_front();
  }

  // Returns the report if the job has failed. It throws if the store is gone.
  std::optional<std::string> report_waiting(const std::string& status, Clock::duration waited,
                                            bool warns) {
    if (status != posted) status_board->post(posted = status);
    if (warns && status_board->claim(status)) {
      std::cerr << concatenate("shardwright: rank ", rank, " has waited for ",
                               std::chrono::duration_cast<std::chrono::seconds>(waited).count(),
                               " seconds, and gives up after ", timeout.count() / 1000, ".",
                               status_board->summary(), "\n");
    }
    if (!guards_accelerator || status.empty() || !status_board->has_any_exit()) return std::nullopt;
    return "another rank has failed. The ranks were here:" + status_board->summary();
  }

  void patrol() {
    bool has_store = true;
    std::unique_lock lock(mutex);
    while (!wake.wait_for(lock, kTick, [&] { return has_ended.load(); })) {
      forget_finished();
      const auto waited =
          waiting.empty() ? Clock::duration{} : Clock::now() - waiting.front().since;
      const std::string status =
          waited > std::min(kPatience, timeout / 4) ? "in " + waiting.front().call : "";
      // On an accelerator the backend ends the process at the time-out, so this is the only report.
      const bool warns = waited > std::clamp(timeout / 2, kGrace, kLongWait) &&
                         !std::exchange(waiting.front().has_warned, true);
      lock.unlock();
      std::optional<std::string> failure;
      try {
        if (has_store) failure = report_waiting(status, waited, warns);
      } catch (const std::exception&) {
        has_store = false;
      }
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

  std::mutex mutex;
  std::condition_variable wake;
  std::list<Waiting> waiting;
  std::atomic<bool> has_ended = false;
  std::atomic<bool> guards_accelerator = false;
  std::atomic<bool> is_reporting = false;
  std::string posted;
  std::string ending;
};

Monitor::Monitor(int rank, std::shared_ptr<StatusBoard> status_board, milliseconds timeout)
    : state_(std::make_shared<State>()) {
  state_->rank = rank;
  state_->status_board = std::move(status_board);
  state_->timeout = timeout;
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
  state_->end("this mesh belongs to a process group that has been destroyed; make a new mesh");
}

bool Monitor::has_ended() const { return state_->has_ended; }

void Monitor::guard_accelerator() const { state_->guards_accelerator = true; }

bool Monitor::guards_accelerator() const { return state_->guards_accelerator; }

void Monitor::expect_alive() const {
  if (!state_->has_ended) return;
  const std::scoped_lock lock(state_->mutex);
  TORCH_CHECK_WITH(DistBackendError, false, state_->ending);
}

void Monitor::watch(const std::string& call, const std::function<void()>& wait,
                    std::function<bool()> is_done) const {
  expect_alive();
  std::unique_lock lock(state_->mutex);
  state_->forget_finished();
  const auto entry = state_->waiting.insert(state_->waiting.end(), {call, Clock::now()});
  lock.unlock();
  try {
    wait();
  } catch (const std::exception& error) {
    state_->is_reporting = true;
    const std::string headline = concatenate(
        "The job cannot go on: a call failed on rank ", state_->rank, " (", first_line_of(error),
        ").\nEvery rank must make the same calls in the same order. The ranks were here:");
    const auto report = ask_store([status_board = state_->status_board, call, headline] {
      TORCH_CHECK(status_board, "no store");
      status_board->post_exit("in " + call);
      return status_board->agree_on_report(headline, kGrace);
    });
    state_->end(report.value_or(headline + list_by_rank({state_->rank}, {"in " + call}) +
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
  ask_store([status_board = state_->status_board, reason] {
    status_board->post_exit(reason);
    return reason;
  });
}

}  // namespace shardwright
