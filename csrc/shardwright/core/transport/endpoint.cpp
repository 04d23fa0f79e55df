#include "shardwright/core/transport/endpoint.h"

#include <pthread.h>
#include <unistd.h>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// A peer that is waiting too answers sooner than this.
constexpr microseconds kPromptAnswer{20};
constexpr int kUntimedTries = 32;
// How often a sleeper looks for dead peers.
constexpr milliseconds kWatchInterval{100};

class Spinning {
 public:
  explicit Spinning(Seat& seat) : seat_(seat) { ++seat_.spinning_threads; }
  ~Spinning() { --seat_.spinning_threads; }
  Spinning(const Spinning&) = delete;
  Spinning& operator=(const Spinning&) = delete;

 private:
  Seat& seat_;
};

}  // namespace

Endpoint::Endpoint(std::shared_ptr<SharedSegment> segment, std::vector<int> ranks, int own,
                   Duration patience)
    : segment_(std::move(segment)),
      board_(segment_->data(), static_cast<int>(ranks.size())),
      ranks_(std::move(ranks)),
      own_(own),
      seat_(board_.seat(own)),
      patience_(patience),
      is_watched_(segment_->claim(own)),
      summation_(board_, own) {
  for (int peer = 0; peer < board_.member_count(); ++peer)
    channels_.push_back(peer == own ? nullptr : std::make_unique<Channel>(board_, own, peer));
  seat_.process = getpid();
  helper_ = std::make_unique<std::thread>([this] { help(); });
}

Endpoint::~Endpoint() {
  // A forked child has this object, but not its thread.
  if (seat_.process != getpid()) {
    [[maybe_unused]] const std::thread* forgotten = helper_.release();
    return;
  }
  close();
  helper_->join();
}

void Endpoint::close() {
  if (seat_.process != getpid()) return;
  const std::scoped_lock lock(mutex_);
  leave_while_locked("the group has been closed");
}

void Endpoint::leave_while_locked(const std::string& reason) {
  if (seat_.has_left.exchange(true)) return;
  ending_ = reason;
  seat_.nudge.ring();
  for (int member = 0; member < board_.member_count(); ++member) board_.seat(member).news.ring();
}

void Endpoint::fail_while_locked(const std::string& reason) {
  leave_while_locked(reason);
  throw TransportError(ending_);
}

template <typename Start>
Ticket Endpoint::post(int peer, const Start& start) {
  Ticket ticket = std::make_shared<Operation>(peer);
  const std::scoped_lock lock(mutex_);
  if (seat_.has_left) throw TransportError(ending_);
  try {
    start(ticket);
  } catch (const TransportError& error) {
    fail_while_locked(error.what());
  }
  ++seat_.unfinished_operations;
  advance_while_locked();
  return ticket;
}

Ticket Endpoint::send(int peer, std::span<const std::byte> data, int tag) {
  return post(peer, [&](const Ticket& ticket) { channels_[peer]->send(data, tag, ticket); });
}

Ticket Endpoint::receive(int peer, std::span<std::byte> data, int tag) {
  return post(peer, [&](const Ticket& ticket) { channels_[peer]->receive(data, tag, ticket); });
}

Ticket Endpoint::sum(SumRequest request) {
  return post(Operation::kEveryone,
              [&](const Ticket& ticket) { summation_.start(std::move(request), ticket); });
}

bool Endpoint::advance() {
  const std::scoped_lock lock(mutex_);
  return !seat_.has_left && advance_while_locked();
}

bool Endpoint::advance_while_locked() {
  bool has_moved = false;
  size_t unfinished = 0;
  try {
    const bool has_summed = has_moved = summation_.advance();
    for (int peer = 0; peer < board_.member_count(); ++peer) {
      if (peer == own_ || (!channels_[peer]->advance() && !has_summed)) continue;
      has_moved = true;
      board_.seat(peer).news.ring();
    }
  } catch (const TransportError& error) {
    fail_while_locked(error.what());
  }
  if (!has_moved) return false;
  for (const auto& channel : channels_) unfinished += channel ? channel->unfinished_count() : 0;
  seat_.unfinished_operations = unfinished + summation_.unfinished_count();
  // Another thread may sleep on an operation that is now done.
  seat_.news.ring();
  return true;
}

// Returns whether it is done. It gives up once nothing has moved for `patience_`.
bool Endpoint::spin(const Operation& operation) {
  const Spinning spinning(seat_);
  // Reading the clock takes as long as a small sum's own work, so the first tries do without.
  std::optional<Clock::time_point> idle_since;
  for (int64_t tries = 0; !operation.is_done && !seat_.has_left; ++tries) {
    if (advance()) {
      idle_since.reset();
      continue;
    }
    if (tries < kUntimedTries) continue;
    if (!idle_since) idle_since = Clock::now();
    const Duration idle = Clock::now() - *idle_since;
    if (idle > patience_) break;
    if (idle < kPromptAnswer / 4) continue;
    if (idle > kPromptAnswer) nudge_peers(operation, false);
    // The thread that we wait for may want this very core.
    std::this_thread::yield();
  }
  return operation.is_done;
}

void Endpoint::nudge_peers(const Operation& operation, bool even_if_spinning) const {
  for (int member = 0; member < board_.member_count(); ++member) {
    if (member == own_ || (operation.peer != member && operation.peer != Operation::kEveryone))
      continue;
    Seat& seat = board_.seat(member);
    if (seat.unfinished_operations == 0 || (seat.spinning_threads > 0 && !even_if_spinning))
      continue;
    if (!seat.is_nudged.exchange(true)) seat.nudge.ring();
  }
}

std::optional<std::string> Endpoint::absence_of(int member) const {
  const Seat& seat = board_.seat(member);
  if (seat.has_left) return concatenate("rank ", ranks_[member], " has left the group");
  if (seat.process != 0 && seat.process != seat_.process &&
      !segment_->is_claimed_by_another_process(member)) {
    return concatenate("the process of rank ", ranks_[member], " has ended");
  }
  return std::nullopt;
}

void Endpoint::expect_progress(const Operation& operation, bool is_overdue, Duration limit) {
  const std::scoped_lock lock(mutex_);
  if (operation.is_done) return;
  if (seat_.has_left) throw TransportError(ending_);
  const bool is_sum = operation.peer == Operation::kEveryone;
  std::vector<int> awaited;
  for (int member = 0; member < board_.member_count(); ++member) {
    if (member == own_ || (!is_sum && member != operation.peer)) continue;
    const std::optional<std::string> absence = absence_of(member);
    // What it put out before it went still counts.
    if (absence && advance_while_locked()) return;
    if (is_sum && !summation_.awaits(member)) continue;
    if (absence) fail_while_locked(*absence);
    awaited.push_back(ranks_[member]);
  }
  if (!is_overdue) return;
  fail_while_locked(concatenate("Timed out waiting ",
                                std::chrono::duration_cast<milliseconds>(limit).count(),
                                "ms for ranks ", bracketed(awaited)));
}

void Endpoint::wait(const Operation& operation, Duration limit) {
  if (operation.is_done) return;
  const Clock::time_point deadline = Clock::now() + limit;
  while (!spin(operation)) {
    expect_progress(operation, Clock::now() > deadline, limit);
    seat_.news.sleep_unless(
        [&] {
          if (advance() || operation.is_done || seat_.has_left) return true;
          nudge_peers(operation, true);
          return false;
        },
        std::min<Duration>(kWatchInterval, limit));
  }
}

void Endpoint::help() {
  pthread_setname_np(pthread_self(), "shardwright_shm");
  while (!seat_.has_left) {
    seat_.nudge.sleep_unless([&] { return seat_.is_nudged || seat_.has_left; },
                             std::chrono::hours(1));
    if (!seat_.is_nudged.exchange(false)) continue;
    try {
      const Spinning spinning(seat_);
      for (Clock::time_point last_move = Clock::now();
           seat_.unfinished_operations > 0 && Clock::now() - last_move < kPromptAnswer;) {
        if (advance()) {
          last_move = Clock::now();
        } else {
          std::this_thread::yield();
        }
      }
    } catch (const TransportError&) {
      // The endpoint has kept the reason for those that wait.
      return;
    }
  }
}

}  // namespace shardwright
