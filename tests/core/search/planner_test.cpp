#include <gtest/gtest.h>

#include <algorithm>

#include "graphs.h"
#include "shardwright/core/planner/search.h"
#include "shardwright/core/schedule/patterns.h"

namespace shardwright::testing {
namespace {

JobRequest request_for(int rank_count, double memory_limit) {
  return {.cluster = gpu_cluster(),
          .row_count = 64,
          .memory_limit = memory_limit,
          .degrees = degrees_matching("auto", rank_count),
          .splitter = Splitter::kMegatron,
          .schedules = {"1f1b", "zb-h1", "interleaved"}};
}

// The shortlist of rough scores must not lose what simulating every combination would find.
TEST(JobSearch, FindsTheBestOfAllFixedChoices) {
  auto [graph, calls] = llama_blocks({12});
  PlannedModel model(std::move(graph), std::move(calls), {}, {});
  for (const double limit : {80e9, 5e9, 3.5e9}) {
    const JobRequest open = request_for(16, limit);
    const Score found = search_job(model, open).estimates[0].score;
    EXPECT_EQ(found.excess_bytes, 0) << limit;
    for (const Degrees& degrees : open.degrees) {
      for (const int choice : {0, 1, 2, 3, 4, 5, 6, 7, 8}) {
        JobRequest fixed = open;
        fixed.degrees = {degrees};
        fixed.zero_stage = 1 + choice % 3;
        fixed.micro_batch = std::array{1, 2, 4}[choice / 3];
        if (degrees.pp > 12) continue;
        const Score other = search_job(model, fixed).estimates[0].score;
        if (other.excess_bytes == 0) {
          EXPECT_LE(found.seconds, 1.005 * other.seconds)
              << limit << " " << to_string(degrees) << " " << choice;
        }
      }
    }
  }
}

TEST(JobSearch, KeepsTheBusiestAxisWithinAHost) {
  auto [graph, calls] = llama_blocks({4});
  PlannedModel model(std::move(graph), std::move(calls), {}, {});
  JobRequest request = request_for(16, 80e9);
  request.degrees = {{1, 1, 8, 2}};
  EXPECT_EQ(
      search_job(model, request).estimates[0].candidate.arrangement.place_of(Axis::kShard).stride,
      1);
  request.degrees = {{2, 8, 1, 1}};
  EXPECT_EQ(
      search_job(model, request).estimates[0].candidate.arrangement.place_of(Axis::kTensor).stride,
      1);
}

TEST(LongSchedule, MatchesTheWholeSimulation) {
  for (const std::string& name : schedule_names()) {
    const int stages = 4 * usual_stages_per_rank(name);
    StageCosts costs(stages, {1, 1.2, 0.8, 0.1});
    costs.back().forward = 1.4;
    const Timeline whole = simulate(named_schedule(name, 4, stages, 100), costs);
    const LongSchedule schedule(name, 4, stages, 100);
    EXPECT_NEAR(std::ranges::max(schedule.ends(costs)), whole.makespan(), 0.01 * whole.makespan())
        << name;
    EXPECT_EQ(simulate(schedule.sample(), costs).peak_activations, whole.peak_activations) << name;
  }
}

TEST(Network, ACollectiveAcrossHostsSharesTheirCards) {
  const Network network = gpu_cluster().network;
  EXPECT_EQ(reach_of(16, 1, 64, network), (Reach{8, 16}));
  EXPECT_EQ(reach_of(4, 4, 64, network), (Reach{2, 4}));
  EXPECT_EQ(reach_of(3, 1, 24, network), (Reach{2, 3}));
  EXPECT_DOUBLE_EQ(gather_cost({8, 16}, network).transfer_seconds,
                   7.0 / 8 / 230e9 + 1.0 / 16 / 23e9);
  EXPECT_DOUBLE_EQ(gather_cost({1, 2}, network).transfer_seconds, 1.0 / 2 / 23e9);
}

}  // namespace
}  // namespace shardwright::testing
