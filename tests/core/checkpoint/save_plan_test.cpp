#include "shardwright/core/checkpoint/save_plan.h"

#include <gtest/gtest.h>

#include <barrier>
#include <thread>

#include "shardwright/core/checkpoint/values.h"
#include "shardwright/core/error.h"
#include "shardwright/core/layout/placement.h"
#include "shardwright/core/voting/simulation.h"

namespace shardwright {
namespace {

// Runs `work` on a thread for each rank. Returns how many bytes the ranks have published.
size_t on_saving_ranks(int count, const std::function<void(const CheckpointRanks&)>& work) {
  std::vector<Vote> votes(count);
  std::vector<Outcome> outcomes(count);
  size_t published = 0;
  std::barrier meeting(count, [&]() noexcept {
    simulate_agreement(votes, 8, [&](int rank, Outcome seen) { outcomes[rank] = std::move(seen); });
    for (const std::string& entry : outcomes[0].gathered) published += entry.size();
  });
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    const auto join_votes = [&, rank](Vote vote, std::string_view /*use*/) {
      votes[rank] = std::move(vote);
      meeting.arrive_and_wait();
      return outcomes[rank];
    };
    threads.emplace_back(work, CheckpointRanks{rank, count, "save", join_votes});
  }
  for (std::thread& thread : threads) thread.join();
  return published;
}

TEST(SavePlan, SendsWhatAStageHasInCommonOnlyAFewTimes) {
  constexpr int kRanks = 128;
  const std::string long_text(10'000, 'x');
  const size_t published = on_saving_ranks(kRanks, [&](const CheckpointRanks& ranks) {
    const Json state = dict_value({{concatenate("stage", ranks.rank % 4), long_text},
                                   {concatenate("rank", ranks.rank), ranks.rank}});
    const SavePlan plan = plan_save(ranks, state, dict_value(), {}, 1024);
    EXPECT_EQ(plan.manifest.state.member("dict").members().size(), 4U + kRanks);
  });
  EXPECT_LT(published, 20 * long_text.size());
}

TEST(SavePlan, GivesEachElementOneWriterThatAReaderFinds) {
  const Mesh mesh({3, 4, 2}, {5,  4,  3,  2,  1,  0,  6,  7,  8,  9,  10, 11,
                              12, 13, 14, 15, 16, 17, 23, 22, 21, 20, 19, 18});
  const Shape shape{1000, 700};
  std::vector<TensorToSave> tensors;
  for (const Placements& placements :
       std::vector<Placements>{{Replicate{}, Shard{0}, Shard{1}},
                               {Replicate{}, Replicate{}, Replicate{}},
                               {RaggedShard{2, {2, 0, 3}}, Replicate{}, Shard{1}}}) {
    tensors.push_back(
        {std::to_string(tensors.size()), "F32", layout_from(placements, mesh, shape), &mesh});
  }
  std::vector<SavePlan> plans(mesh.size());
  on_saving_ranks(mesh.size(), [&](const CheckpointRanks& ranks) {
    plans[ranks.rank] = plan_save(ranks, dict_value(), dict_value(), tensors, 100'000);
    EXPECT_NO_THROW(check_shares(ranks, plans[ranks.rank], {7, 7, 7}));
    EXPECT_THROW(check_shares(ranks, plans[ranks.rank], {7, 7, ranks.rank == 9 ? 8U : 7U}),
                 CheckpointError);
  });
  for (size_t index = 0; index < tensors.size(); ++index) {
    const StoredTensor& stored = plans[0].manifest.tensors[index];
    std::vector<Region> regions;
    for (int position = 0; position < position_count(stored.layout->split_parts()); ++position) {
      for (const int rank : writers_of_shard(stored, position)) {
        const TensorShare& share = plans[rank].shares[index];
        for (size_t piece = 0; piece < share.held.size(); ++piece) {
          if (share.writes[piece]) regions.push_back(share.held[piece].region);
        }
      }
    }
    EXPECT_GT(stored.writer_count, 1);
    EXPECT_NO_THROW(check_tiling(shape, regions));
  }
}

}  // namespace
}  // namespace shardwright
