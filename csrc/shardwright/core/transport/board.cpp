#include "shardwright/core/transport/board.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <climits>

namespace shardwright {
namespace {

// Small enough to stay in a core's cache between being written and being read.
constexpr size_t kUsualSlotBytes = 128U << 10U;
constexpr size_t kLargestRingBytes = 512U << 10U;
// Rings grow in number with the square of the members, so they shrink to stay near this.
constexpr size_t kAllRingBytes = 8U << 20U;
constexpr size_t kSmallestRingBytes = 4U << 10U;

}  // namespace

// std::atomic's own waiting is private to a process.
void Bell::ring() {
  if (sleepers_ == 0) return;
  ++rings_;
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Bell::sleep(uint32_t heard, std::chrono::nanoseconds limit) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
  const timespec duration{seconds.count(), (limit - seconds).count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, heard, &duration, nullptr, 0);
}

Board::Board(std::byte* memory, int member_count)
    : memory_(memory),
      member_count_(member_count),
      slot_size_(std::max(kUsualSlotBytes, member_count * kCacheLine)),
      ring_size_(std::clamp(std::bit_floor(kAllRingBytes / member_count / member_count),
                            kSmallestRingBytes, kLargestRingBytes)) {}

size_t Board::size() const {
  return member_count_ * (member_size() + (member_count_ - 1) * lane_size());
}

Seat& Board::seat(int member) const {
  return *reinterpret_cast<Seat*>(memory_ + member * member_size());
}

std::byte* Board::slot(int member, uint64_t round) const {
  return memory_ + member * member_size() + sizeof(Seat) + round % kSlotCount * slot_size_;
}

std::byte* Board::start_of_lane(int from, int to) const {
  const int index = from * (member_count_ - 1) + (to < from ? to : to - 1);
  return memory_ + member_count_ * member_size() + index * lane_size();
}

Lane& Board::lane(int from, int to) const {
  return *reinterpret_cast<Lane*>(start_of_lane(from, to));
}

std::span<std::byte> Board::ring(int from, int to) const {
  return {start_of_lane(from, to) + sizeof(Lane), ring_size_};
}

}  // namespace shardwright
