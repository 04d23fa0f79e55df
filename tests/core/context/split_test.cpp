#include "shardwright/core/context/split.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "shardwright/core/layout/dim_layout.h"
#include "shardwright/core/search/degrees.h"

namespace shardwright::testing {
namespace {

TEST(ContextSplit, ZigzagCoversAllTokensAndEvensCausalWork) {
  for (int size = 1; size <= 6; ++size) {
    for (int64_t length = 0; length <= 100; ++length) {
      std::vector<int> owners(length);
      Shape work(size);
      for (int place = 0; place < size; ++place) {
        for (const Range run : zigzag_runs(length, size, place)) {
          for (int64_t token = run.begin; token < run.end; ++token) {
            ++owners[token];
            work[place] += token + 1;
          }
        }
      }
      EXPECT_EQ(std::ranges::count(owners, 1), length);
      const int64_t slack = length % (int64_t{2} * size) == 0 ? 0 : 2 * length;
      EXPECT_LE(std::ranges::max(work) - std::ranges::min(work), slack) << size << " " << length;
    }
  }
}

void expect_each_head_once(int64_t key_heads, int64_t group, const ContextSplit& split) {
  std::vector<int> attended(key_heads * group);
  for (const std::vector<Heads>& round : rounds_of_heads(key_heads * group, key_heads, split)) {
    ASSERT_EQ(std::ssize(round), split.head_ways);
    for (const auto& [query, key] : round) {
      for (int64_t head = query.begin; head < query.end; ++head) {
        ++attended[head];
        // As a kernel pairs the heads that it is given.
        EXPECT_EQ(key.begin + (head - query.begin) / (query.size() / key.size()), head / group);
      }
    }
  }
  EXPECT_EQ(std::ranges::count(attended, 1), std::ssize(attended));
}

TEST(ContextSplit, EveryQueryHeadMeetsItsOwnKeysOnce) {
  for (int64_t key_heads = 0; key_heads <= 13; ++key_heads) {
    for (int64_t group = 1; group <= 9; ++group) {
      for (int ways = 1; ways <= 9; ++ways) {
        expect_each_head_once(key_heads, group, {ways, ways});
        expect_each_head_once(key_heads, group, {2 * ways, ways});
      }
    }
  }
}

TEST(ContextSplit, OneKeyHeadTravelsOnceForSeveralRounds) {
  const auto rounds = rounds_of_heads(32, 8, {8, 8});
  ASSERT_EQ(rounds.size(), 4);
  EXPECT_TRUE(share_keys(rounds[0], rounds[3]));
  EXPECT_EQ(rounds_of_heads(32, 8, {16, 8}).size(), 1);
}

TEST(ContextSplit, AFurtherSplitCanBeUndone) {
  const Parts context{{0, 2, 1}};
  const Parts tensor{{1, 3, 1}};
  const DimLayout tokens = split_further({whole_factor(11)}, context);
  const DimLayout finer = split_further(tokens, tensor);
  EXPECT_EQ(sizes_of(finer[0]), (Shape{1, 2, 2, 2, 2, 2}));
  EXPECT_EQ(split_before(finer, tensor), tokens);
  EXPECT_FALSE(is_split(split_before(finer, context)));
}

TEST(Degrees, ExpertsNeverStraddleTheOtherDegrees) {
  for (const Degrees& degrees : degrees_matching("auto,tp=1,pp=1", 72, {72, 72})) {
    const Parts experts = degrees.expert_parts();
    EXPECT_EQ(position_count(experts), degrees.ep);
    for (const int block : {degrees.cp, degrees.shard_count(), 72})
      EXPECT_TRUE(without(simplified({{0, block, 1}}), experts)) << to_string(degrees);
  }
  EXPECT_EQ(to_string(degrees_matching("auto,dp=2,ep=4", 8)[0]), "dp=2,fsdp=4,ep=4");
}

}  // namespace
}  // namespace shardwright::testing
