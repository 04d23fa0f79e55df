#include "shardwright/core/pipeline/cuts.h"

#include <gtest/gtest.h>

#include <random>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

Segment block_of_time(double time) {
  return {.plain = {{time, time, time, 0, 10, 5}, 10},
          .recomputed = {{time, 3 * time, 0, 0, 1, 0}, 11},
          .state_bytes = 4,
          .may_be_recomputed = true};
}

TEST(Cuts, CountAHeavyHead) {
  std::vector segments(8, block_of_time(1));
  segments.push_back(block_of_time(4));
  const LongSchedule schedule("1f1b", 2, 2, 8);
  EXPECT_EQ(choose_stages({segments, schedule}).stages[0].segments, (Range{0, 6}));
  segments[6].may_begin_stage = false;
  EXPECT_NE(choose_stages({segments, schedule}).stages[0].segments.end, 6);
}

TEST(Cuts, AreCloseToTheBestOfAll) {
  std::mt19937 random(3);
  std::uniform_real_distribution<double> time(0.2, 3);
  const LongSchedule schedule("zb-h1", 3, 3, 12);
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<Segment> segments(10);
    for (Segment& segment : segments) segment = block_of_time(time(random));
    const double found = choose_stages({segments, schedule}).makespan();
    for (int first = 1; first < 9; ++first) {
      for (int second = first + 1; second < 10; ++second)
        EXPECT_LE(found, 1.03 * choose_stages({segments, schedule, {first, second}}).makespan());
    }
  }
}

TEST(Cuts, GiveInterleavedRanksEqualShares) {
  const std::vector segments(20, block_of_time(1));
  const LongSchedule schedule("interleaved", 4, 8, 16);
  const Staging staging =
      choose_stages({.segments = segments, .schedule = schedule, .refines = false});
  for (size_t rank = 0; rank < 4; ++rank)
    EXPECT_EQ(staging.stages[rank].segments.size() + staging.stages[rank + 4].segments.size(), 5);
}

TEST(Cuts, RecomputeOnlyWhereMemoryIsShort) {
  const std::vector segments(8, block_of_time(1));
  const LongSchedule schedule("1f1b", 2, 2, 8);
  // The first stage has two micro-batches in flight, and would need 16 + 80 bytes.
  const Staging staging = choose_stages({segments, schedule, {4}, 72});
  EXPECT_EQ(staging.stages[0].recomputed_end, 2);
  EXPECT_EQ(staging.peak_bytes, (std::vector<double>{16 + 2 * 22, 16 + 40}));
  EXPECT_EQ(staging.stages[1].recomputed_end, 4);
  EXPECT_EQ(choose_stages({segments, schedule, {}, 30}).most_bytes(), 16 + 2 * 4 + 10);
  EXPECT_THROW(choose_stages({{segments[0]}, schedule}), Error);
}

}  // namespace
}  // namespace shardwright
