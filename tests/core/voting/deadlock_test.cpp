#include "shardwright/core/voting/deadlock.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace shardwright {
namespace {

// Starts a call, and returns the progress of a rank that waits in it.
RankProgress waiting_in(RankProgress& rank, uint64_t channel, const std::vector<int>& members,
                        int tag = 0) {
  const int64_t number = rank.started[channel].add(tag);
  RankProgress posted = rank;
  posted.awaited = {{channel, number, tag, as_rank_runs(members)}};
  return decode_progress(encode_progress(posted));
}

TEST(Deadlock, ACircleOfWaitsIsOne) {
  std::vector<RankProgress> ranks(3);
  std::vector posts{waiting_in(ranks[0], 1, {0, 1}), waiting_in(ranks[1], 2, {1, 2}),
                    decode_progress("")};
  EXPECT_FALSE(is_deadlock(posts));
  posts[2] = waiting_in(ranks[2], UINT64_MAX, {0, 2});
  EXPECT_TRUE(is_deadlock(posts));
}

TEST(Deadlock, SoIsACallThatAMemberHasMadeDifferently) {
  std::vector<RankProgress> ranks(2);
  const RankProgress first = waiting_in(ranks[0], 1, {0, 1}, 5);
  ranks[1].started[1].add(6);
  EXPECT_TRUE(is_deadlock({first, waiting_in(ranks[1], 1, {0, 1}, 5)}));
}

TEST(Deadlock, SoIsACallThatAMemberHasFinishedWithout) {
  RankProgress first;
  RankProgress second{.has_finished = true};
  const RankProgress posted = waiting_in(first, 1, {0, 1});
  EXPECT_TRUE(is_deadlock({posted, decode_progress(encode_progress(second))}));
  second.started[1].add(0);
  EXPECT_FALSE(is_deadlock({posted, second}));
}

TEST(Deadlock, RanksThatKeepOneOrderAreNeverAccused) {
  const std::vector<std::vector<int>> channels{{0, 1, 2, 3, 4, 5}, {0, 2, 4}, {1, 3, 5}, {0, 1},
                                               {0, 1, 3, 4},       {2, 5}};
  std::mt19937 random(0);
  for (int draw = 0; draw < 500; ++draw) {
    std::vector<RankProgress> ranks(6);
    std::vector<RankProgress> posts(6);
    for (int call = 0; call < 40; ++call) {
      const size_t channel = random() % channels.size();
      for (const int rank : channels[channel]) {
        const RankProgress post = waiting_in(ranks[rank], channel, channels[channel], call);
        if (random() % 8 == 0) posts[rank] = post;
      }
      ASSERT_FALSE(is_deadlock(posts));
    }
  }
}

}  // namespace
}  // namespace shardwright
