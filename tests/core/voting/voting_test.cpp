#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "shardwright/core/voting/simulation.h"
#include "shardwright/core/voting/tally.h"
#include "shardwright/core/voting/tree.h"

namespace shardwright {
namespace {

Vote random_vote(std::mt19937& random) {
  Vote vote;
  vote.flags.resize(random() % 4);
  for (uint8_t& flag : vote.flags) flag = random() % 40 == 0 ? 1U << (random() % 8) : 0;
  vote.sums.resize(random() % 4);
  for (int64_t& term : vote.sums) term = static_cast<int64_t>(random() % 200) - 100;
  vote.maxima.resize(1 + random() % 2);
  for (int64_t& value : vote.maxima) value = -1 - static_cast<int64_t>(random() % 1000);
  if (random() % 9 == 0) vote.text.assign(random() % 2000, static_cast<char>(random() % 100));
  if (random() % 9 == 0) vote.failure = std::string(random() % 3, 'x');
  vote.gathered.resize(random() % 3, std::to_string(random()));
  vote.compared.resize(random() % 4);
  for (std::optional<int64_t>& value : vote.compared) {
    if (random() % 3 != 0) value = random() % 30 == 0 ? 0 : -7;
  }
  return vote;
}

// What `own` must get, worked out without a tree.
Outcome joined_directly(std::vector<Vote> votes, int own) {
  Outcome all;
  for (const Vote& vote : votes) {
    all.flags.resize(std::max(all.flags.size(), vote.flags.size()));
    all.sums.resize(std::max(all.sums.size(), vote.sums.size()));
    all.maxima.resize(std::max(all.maxima.size(), vote.maxima.size()), INT64_MIN);
  }
  for (int rank = 0; rank < std::ssize(votes); ++rank) {
    Vote& vote = votes[rank];
    if (rank == own) all.sums_before = all.sums;
    vote.maxima.resize(all.maxima.size());
    for (size_t at = 0; at < vote.flags.size(); ++at) all.flags[at] |= vote.flags[at];
    for (size_t at = 0; at < vote.sums.size(); ++at) all.sums[at] += vote.sums[at];
    for (size_t at = 0; at < vote.maxima.size(); ++at)
      all.maxima[at] = std::max(all.maxima[at], vote.maxima[at]);
    if (all.text.empty()) all.text = vote.text;
    if (vote.failure && all.failure_count++ == 0) {
      all.failure = vote.failure;
      all.failed_rank = rank;
    }
    all.gathered.insert(all.gathered.end(), vote.gathered.begin(), vote.gathered.end());
  }
  std::map<size_t, std::set<int64_t>> given;
  for (const Vote& vote : votes) {
    all.differs.resize(std::max(all.differs.size(), vote.compared.size()));
    for (size_t at = 0; at < vote.compared.size(); ++at) {
      if (const std::optional<int64_t> value = vote.compared[at]) given[at].insert(*value);
      all.differs[at] = given[at].size() > 1;
    }
  }
  return all;
}

auto fields_of(const Outcome& outcome) {
  return std::tuple(outcome.flags, outcome.sums, outcome.maxima, outcome.text, outcome.failure,
                    outcome.gathered, outcome.sums_before, outcome.failed_rank,
                    outcome.failure_count, outcome.differs);
}

TEST(Voting, EveryRankGetsTheJoinedVotes) {
  std::mt19937 random(0);
  for (const int rank_count : {1, 2, 3, 8, 17, 100, 211}) {
    for (const int ranks_per_host : {1, 2, 8, 1000}) {
      std::vector<Vote> votes(rank_count);
      for (Vote& vote : votes) vote = random_vote(random);
      int seen = 0;
      simulate_agreement(votes, ranks_per_host, [&](int rank, const Outcome& outcome) {
        ++seen;
        ASSERT_EQ(fields_of(outcome), fields_of(joined_directly(votes, rank)));
      });
      EXPECT_EQ(seen, rank_count);
    }
  }
}

TEST(Voting, TheTreeGoesByHostFirst) {
  EXPECT_EQ(tree_branches({0, 1, 2, 3, 4, 5}, 2),
            (std::vector<Branch>{{0, 1}, {2, 3}, {4, 5}, {0, 2, 4}}));
  EXPECT_EQ(tree_branches({1, 3, 9, 17, 18}, 8),
            (std::vector<Branch>{{1, 3}, {17, 18}, {1, 9, 17}}));
  EXPECT_TRUE(tree_branches({5}, 8).empty());
}

TEST(Voting, NoRankDoesMoreInALargerJob) {
  for (const int ranks_per_host : {1, 8, 1 << 20}) {
    std::vector<int> ranks(16384);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::map<int, size_t> connections;
    for (const Branch& branch : tree_branches(ranks, ranks_per_host)) {
      for (const int rank : branch) connections[rank] += branch.size() - 1;
    }
    for (const auto& [rank, count] : connections)
      ASSERT_LT(count, kMostRanksInHostBranch + 2U * kMostChildHosts);
    const std::vector<Vote> votes(ranks.size(), {.flags = std::vector<uint8_t>(128), .sums = {1}});
    for (const AgreementLoad& load :
         simulate_agreement(votes, ranks_per_host, [](int, const Outcome&) {})) {
      ASSERT_LE(load.messages, 2 * (kMostRanksInHostBranch + kMostChildHosts));
      ASSERT_EQ(load.bytes, load.messages * static_cast<int64_t>(kMessageHeadBytes));
    }
  }
}

TEST(Voting, RefusesAMessageOfAnotherAgreementOrOneCutShort) {
  const std::string message = Tally(1, 7, {.text = std::string(900, 'x')}).message_to_parent();
  EXPECT_EQ(message_size(message.substr(0, kMessageHeadBytes)), message.size());
  EXPECT_THROW(Tally(0, 8, {}).add_child(message), std::runtime_error);
  EXPECT_THROW(Tally(0, 7, {}).add_child(message.substr(0, 600)), std::runtime_error);
}

}  // namespace
}  // namespace shardwright
