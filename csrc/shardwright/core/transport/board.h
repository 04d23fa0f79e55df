#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

namespace shardwright {

inline constexpr size_t kCacheLine = 64;
// How many rounds of a sum a member may be ahead of the slowest.
inline constexpr uint64_t kSlotCount = 4;

// What threads of any process sleep on. Ringing costs no system call while nobody does.
class alignas(kCacheLine) Bell {
 public:
  void ring();

  // Sleeps until the bell rings, unless `has_news` finds what would have rung it.
  template <typename Check>
  void sleep_unless(const Check& has_news, std::chrono::nanoseconds limit) {
    ++sleepers_;
    const uint32_t heard = rings_;
    try {
      if (!has_news()) sleep(heard, limit);
    } catch (...) {
      --sleepers_;
      throw;
    }
    --sleepers_;
  }

 private:
  void sleep(uint32_t heard, std::chrono::nanoseconds limit);

  std::atomic<uint32_t> rings_;
  std::atomic<uint32_t> sleepers_;
};

// What one member shows the others. Fields that change together share a cache line.
struct Seat {
  // Its callers sleep on the first, and its helper thread on the second.
  Bell news;
  Bell nudge;

  alignas(kCacheLine) std::atomic<bool> is_nudged;
  std::atomic<bool> has_left;
  std::atomic<int32_t> process;

  alignas(kCacheLine) std::atomic<uint32_t> unfinished_operations;
  std::atomic<uint32_t> spinning_threads;

  // Rounds of sums: those whose input it has put out, whose share it has added, and that it is
  // done with.
  alignas(kCacheLine) std::atomic<uint64_t> staged;
  std::array<std::atomic<uint64_t>, kSlotCount> stamps;
  alignas(kCacheLine) std::atomic<uint64_t> summed;
  alignas(kCacheLine) std::atomic<uint64_t> consumed;
};

// A ring of bytes from one member to another. Both counts only grow.
struct Lane {
  alignas(kCacheLine) std::atomic<uint64_t> written;
  alignas(kCacheLine) std::atomic<uint64_t> read;
};

// Where everything lies in a group's segment. Zeros are its first state.
class Board {
 public:
  static size_t size_for(int member_count) { return Board(nullptr, member_count).size(); }

  Board(std::byte* memory, int member_count);

  int member_count() const { return member_count_; }
  size_t slot_size() const { return slot_size_; }

  Seat& seat(int member) const;
  std::byte* slot(int member, uint64_t round) const;
  Lane& lane(int from, int to) const;
  std::span<std::byte> ring(int from, int to) const;

 private:
  size_t size() const;
  size_t member_size() const { return sizeof(Seat) + kSlotCount * slot_size_; }
  size_t lane_size() const { return sizeof(Lane) + ring_size_; }
  std::byte* start_of_lane(int from, int to) const;

  std::byte* memory_;
  int member_count_;
  size_t slot_size_;
  size_t ring_size_;
};

}  // namespace shardwright
