#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "shardwright/runtime/comm/status_board.h"

namespace shardwright {

// A call's place on its channel, by which other ranks can tell whether it will ever end.
// core/voting/deadlock.h has the terms.
struct CallMark {
  uint64_t channel = 0;
  int64_t number = 0;
  int tag = 0;
  // They ascend, and outlive the call. Null for a call that other ranks know nothing of.
  const std::vector<int>* members = nullptr;
};

// Knows which call this rank waits in, and turns a backend's failure into an error that says which
// ranks were in which call. A healthy job costs it no message: a thread of its own posts a call
// only once it has been waiting for a while. From those posts it finds ranks that wait for each
// other, which would otherwise do so until the time-out.
class Monitor {
 public:
  // `status_board` is null in a process that runs alone. `timeout` is that of the process groups.
  // Until `close`, another thread may call `abort`, which must make this rank's waits fail.
  Monitor(int rank, std::shared_ptr<StatusBoard> status_board, std::chrono::milliseconds timeout,
          std::function<void()> abort);
  ~Monitor();
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  // Counts a call that this rank is about to start.
  CallMark mark(uint64_t channel, const std::vector<int>& members, int tag = 0) const;
  // Waits, through the store, for all members to come to a channel's only call. It is for within
  // `watch`, before a wait that `abort` could not end.
  void meet(const CallMark& mark) const;

  // Runs `wait`, which may block on other ranks. If it throws, this and every later call raise the
  // job's report. `is_done` is for a call that goes on after `wait`, as on an accelerator.
  void watch(const std::string& call, const std::function<void()>& wait,
             std::function<bool()> is_done = {}, const CallMark& mark = {}) const;

  // Fails if the job has failed, or has been closed.
  void expect_alive() const;
  bool has_ended() const;

  // An accelerator's backend does not notice that a peer has failed, and a host that waits for its
  // device cannot be made to raise. From now on such a wait ends the process, with the job's
  // report.
  void guard_accelerator() const;
  bool guards_accelerator() const;
  // Puts that end off for so long, in which another thread may start the process again.
  void set_lingering(std::chrono::milliseconds time) const;

  // Tells the ranks that will wait for this one why it is leaving.
  void post_exit(const std::string& reason) const;
  void close();

 private:
  struct State;
  // The thread shares it, because a store whose host is gone can block that thread for long.
  std::shared_ptr<State> state_;
};

}  // namespace shardwright
