#include "shardwright/core/step/transfers.h"

#include <gtest/gtest.h>

#include <set>

#include "../schedule/random_costs.h"
#include "shardwright/core/error.h"
#include "shardwright/core/schedule/patterns.h"

namespace shardwright {
namespace {

// Making the programs proves that they are complete, and finish with sends that block.
TEST(Transfers, FinishUnderAllSchedulesUpTo32StagesAnd128MicroBatches) {
  std::mt19937 random(1);
  for (const std::string& name : schedule_names()) {
    const int usual = usual_stages_per_rank(name);
    for (int ranks = 1; ranks * usual <= 32; ++ranks) {
      const int more =
          pattern_named(name).loops ? 1 + static_cast<int>(random() % (32 / ranks)) : usual;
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
