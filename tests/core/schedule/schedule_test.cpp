#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "random_costs.h"
#include "shardwright/core/error.h"
#include "shardwright/core/schedule/patterns.h"
#include "shardwright/core/schedule/search.h"
#include "shardwright/core/step/transfers.h"

namespace shardwright {
namespace {

double peak_of(const Timeline& timeline) { return std::ranges::max(timeline.peak_activations); }

TEST(Schedules, HaveTheirKnownBubblesAndPeaks) {
  for (const int ranks : {2, 4, 8}) {
    const int count = 4 * ranks;
    const auto timeline = [&](const char* name) {
      const int stages = ranks * usual_stages_per_rank(name);
      return simulate(named_schedule(name, ranks, stages, count), StageCosts(stages));
    };
    EXPECT_EQ(timeline("gpipe").makespan(), 3 * (count + ranks - 1));
    EXPECT_EQ(timeline("1f1b").makespan(), 3 * (count + ranks - 1));
    EXPECT_EQ(timeline("zb-h1").makespan(), 3 * count + ranks - 1);
    EXPECT_EQ(timeline("interleaved").makespan(), 3 * (2 * count + ranks - 1));
    EXPECT_EQ(timeline("zb-v").longest_span(), 6 * count);
    EXPECT_EQ(timeline("looped-bfs").makespan(), 3 * (2 * count + ranks - 1));
    EXPECT_EQ(timeline("dualpipe-v").makespan(), 6 * count + ranks - 1);
    EXPECT_EQ(peak_of(timeline("dualpipe-v")), 2 * ranks + 1);
    EXPECT_EQ(peak_of(timeline("looped-bfs")), 2 * count);
    EXPECT_EQ(peak_of(timeline("gpipe")), count);
    EXPECT_EQ(peak_of(timeline("1f1b")), ranks);
    EXPECT_EQ(peak_of(timeline("zb-h1")), ranks);
    EXPECT_EQ(peak_of(timeline("zb-v")), 2 * ranks);
  }
}

TEST(Schedules, SurviveTheirTextForm) {
  const Schedule schedule = named_schedule("zb-v", 3, 6, 5);
  const Schedule read = parse_schedule(rows_of(schedule));
  EXPECT_EQ(read.actions, schedule.actions);
  EXPECT_EQ(read.rank_of_stage, schedule.rank_of_stage);
}

TEST(ScheduleSearch, KeepsItsLimitAndIsNoWorseThanTheNamedOnes) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 20; ++trial) {
    const int ranks = 2 + static_cast<int>(random() % 5);
    const int count = 1 + static_cast<int>(random() % 20);
    const StageCosts costs = random_costs(random, ranks);
    const Timeline named = simulate(named_schedule("1f1b", ranks, ranks, count), costs);
    for (const double limit : {1.0, 1.0 * ranks, 2.0 * ranks}) {
      const Schedule found =
          search_schedule(costs, count, std::vector(ranks, limit), Goal::kMakespan);
      order_transfers(found, costs);
      const Timeline timeline = simulate(found, costs);
      EXPECT_LE(peak_of(timeline), limit + 1e-9);
      EXPECT_TRUE(limit < ranks || timeline.makespan() <= named.makespan() + 1e-9) << trial;
    }
    EXPECT_THROW(search_schedule(costs, count, std::vector(ranks, 0.9), Goal::kMakespan), Error);
  }
}

}  // namespace
}  // namespace shardwright
