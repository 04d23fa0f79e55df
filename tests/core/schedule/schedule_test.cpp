#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "shardwright/core/error.h"
#include "shardwright/core/schedule/patterns.h"
#include "shardwright/core/schedule/search.h"
#include "shardwright/core/step/transfers.h"

namespace shardwright {
namespace {

StageCosts random_costs(std::mt19937& random, int stage_count) {
  std::uniform_real_distribution<double> time(0.1, 2);
  StageCosts costs(stage_count);
  for (StageCost& cost : costs)
    cost = {time(random), time(random), time(random), time(random) / 4, 1, 0.5};
  return costs;
}

double peak_of(const Timeline& timeline) { return std::ranges::max(timeline.peak_activations); }

// Making the programs proves that they are complete, and finish with sends that block.
TEST(Schedules, AllFinishUpTo32StagesAnd128MicroBatches) {
  std::mt19937 random(1);
  for (const std::string& name : schedule_names()) {
    const int usual = usual_stages_per_rank(name);
    for (int ranks = 1; ranks * usual <= 32; ++ranks) {
      const int more =
          name.starts_with("interleaved") ? 1 + static_cast<int>(random() % (32 / ranks)) : usual;
      for (const int stages : std::set{ranks * usual, ranks * more}) {
        for (const int count : std::set{1, std::max(ranks - 1, 1), ranks, ranks + 1, 2 * ranks + 1,
                                        1 + static_cast<int>(random() % 128), 128}) {
          SCOPED_TRACE(concatenate(name, ": ", ranks, " ranks, ", stages, " stages, ", count));
          const Schedule schedule = named_schedule(name, ranks, stages, count);
          EXPECT_NO_THROW(order_transfers(schedule, random_costs(random, stages)));
          EXPECT_NO_THROW(order_transfers(without_backward(schedule), StageCosts(stages)));
        }
      }
    }
  }
}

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

TEST(Checker, RefusesWhatCannotFinish) {
  for (const std::vector<std::string>& rows :
       std::vector<std::vector<std::string>>{{"0F0 0B0 0F1 0B1", "1F1 1B1 1F0 1B0"},
                                             {"0F0 0B0", "1F0"},
                                             {"0B0 0F0"},
                                             {"0F0 0F0 0B0"},
                                             {"0F0 0I0"},
                                             {"0F0 0B0 0W0"},
                                             {"0F0 0B0", "2F0 2B0"},
                                             {"0F0 0B0", "0F1 0B1"}}) {
    EXPECT_THROW(
        {
          const Schedule schedule = parse_schedule(rows);
          order_transfers(schedule, StageCosts(schedule.stage_count()));
        },
        Error)
        << rows[0];
  }
}

// Right if sends were buffered, as they are on Gloo but not on NCCL.
TEST(Checker, RefusesTwoRanksThatBothSendFirst) {
  const Schedule schedule = named_schedule("1f1b", 2, 2, 2);
  std::vector<Instructions> programs(2);
  for (int rank = 0; rank < 2; ++rank) {
    for (const Action& action : schedule.actions[rank]) {
      if (const auto source = schedule.source_of(action))
        programs[rank].push_back(
            {Instruction::Kind::kReceive, {*source, action.work, action.micro_batch}, *source});
      programs[rank].push_back({Instruction::Kind::kCompute, action});
      if (const auto target = schedule.target_of(action))
        programs[rank].push_back({Instruction::Kind::kSend, action, *target});
    }
  }
  EXPECT_THROW(check_transfers(schedule, programs), Error);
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

TEST(Edges, AreSortedPairsInOneOrder) {
  using Edges = std::vector<std::pair<int, int>>;
  EXPECT_EQ(pipeline_edges({4, 2, 0}, {0, 1, 2}), (Edges{{0, 2}, {2, 4}}));
  EXPECT_EQ(pipeline_edges({1, 3, 5}, {0, 1, 2, 0, 1, 2}), (Edges{{1, 3}, {1, 5}, {3, 5}}));
  EXPECT_EQ(pipeline_edges({0, 1}, {0, 1, 0, 1}), (Edges{{0, 1}}));
  EXPECT_THROW(pipeline_edges({0, 1, 2}, {0, 1}), Error);
  EXPECT_THROW(check_pipeline_ranks({0, 0}, 2), Error);
}

}  // namespace
}  // namespace shardwright
