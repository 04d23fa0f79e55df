#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "shardwright/core/transport/channel.h"
#include "shardwright/core/transport/segment.h"
#include "shardwright/core/transport/summation.h"

namespace shardwright {

// One member's end of a group's shared memory. Any thread may use it.
//
// Whoever starts an operation or waits for one does the copying, so nothing is handed from thread
// to thread. Only when a peer is held up by a member that has gone off to compute does it wake that
// member's helper thread, which thus runs on a core that would be idle.
class Endpoint {
 public:
  using Duration = std::chrono::nanoseconds;

  // `segment` has `Board::size_for` the ranks, which errors name. A waiting thread spins for
  // `patience`, and then sleeps.
  Endpoint(std::shared_ptr<SharedSegment> segment, std::vector<int> ranks, int own,
           Duration patience);
  ~Endpoint();
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  // Whether the others would notice this process's death.
  bool is_watched() const { return is_watched_; }

  // The memory must stay until the operation is done, or the endpoint has failed or closed.
  Ticket send(int peer, std::span<const std::byte> data, int tag);
  Ticket receive(int peer, std::span<std::byte> data, int tag);
  // All members must start their sums in one order.
  Ticket sum(SumRequest request);

  void wait(const Operation& operation, Duration limit);
  // Those that wait for this member fail, once they have taken what it has sent.
  void close();

 private:
  using Clock = std::chrono::steady_clock;

  template <typename Start>
  Ticket post(int peer, const Start& start);
  bool advance();
  bool advance_while_locked();
  [[noreturn]] void fail_while_locked(const std::string& reason);
  void leave_while_locked(const std::string& reason);

  bool spin(const Operation& operation);
  void nudge_peers(const Operation& operation, bool even_if_spinning) const;
  std::optional<std::string> absence_of(int member) const;
  void expect_progress(const Operation& operation, bool is_overdue, Duration limit);
  void help();

  std::shared_ptr<SharedSegment> segment_;
  Board board_;
  std::vector<int> ranks_;
  int own_;
  Seat& seat_;
  Duration patience_;
  bool is_watched_;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Channel>> channels_;
  Summation summation_;
  // Why this member has left.
  std::string ending_;
  std::unique_ptr<std::thread> helper_;
};

}  // namespace shardwright
