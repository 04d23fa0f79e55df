#include "shardwright/core/pipeline/cuts.h"

#include <gtest/gtest.h>

#include <random>

#include "shardwright/core/error.h"
#include "shardwright/core/schedule/patterns.h"

namespace shardwright {
namespace {

Segment block_of_time(double time) { return {{time, time, time, 0, 10, 5}, 4, 1, true, true}; }

double makespan_with(const std::vector<StageChoice>& stages, const Schedule& schedule) {
  StageCosts costs;
  for (const StageChoice& stage : stages) costs.push_back(stage.cost);
  return simulate(schedule, costs).makespan();
}

TEST(Cuts, CountAHeavyHead) {
  std::vector segments(8, block_of_time(1));
  segments.push_back(block_of_time(4));
  const Schedule schedule = named_schedule("1f1b", 2, 2, 8);
  EXPECT_EQ(choose_stages(segments, schedule)[0].segments, (Range{0, 6}));
  segments[6].may_begin_stage = false;
  EXPECT_NE(choose_stages(segments, schedule)[0].segments.end, 6);
}

TEST(Cuts, AreCloseToTheBestOfAll) {
  std::mt19937 random(3);
  std::uniform_real_distribution<double> time(0.2, 3);
  const Schedule schedule = named_schedule("zb-h1", 3, 3, 12);
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<Segment> segments(10);
    for (Segment& segment : segments) segment = block_of_time(time(random));
    const double found = makespan_with(choose_stages(segments, schedule), schedule);
    for (int first = 1; first < 9; ++first) {
      for (int second = first + 1; second < 10; ++second)
        EXPECT_LE(found, 1.03 * makespan_with(choose_stages(segments, schedule, {first, second}),
                                              schedule));
    }
  }
}

TEST(Cuts, RecomputeOnlyWhereMemoryIsShort) {
  const std::vector segments(8, block_of_time(1));
  const Schedule schedule = named_schedule("1f1b", 2, 2, 8);
  // The first stage has two micro-batches in flight, and would need 16 + 80 bytes.
  const std::vector<StageChoice> stages = choose_stages(segments, schedule, {4}, 72);
  EXPECT_EQ(stages[0].recomputed, (std::vector{0, 1}));
  EXPECT_EQ(stages[0].peak_bytes, 16 + 10 + 2 * 22);
  EXPECT_TRUE(stages[1].recomputed.empty());
  EXPECT_THROW(choose_stages(segments, schedule, {}, 30), Error);
  EXPECT_THROW(choose_stages({segments[0]}, schedule), Error);
}

}  // namespace
}  // namespace shardwright
