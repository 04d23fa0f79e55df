#include "shardwright/core/balance/balance.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "shardwright/core/balance/bins.h"
#include "shardwright/core/balance/shuffle.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Dealt in order. Lengths are cut at 8,192, and are uniform or have a long tail.
StepSamples drawn_step(std::mt19937& random, int rank_count, int each, bool is_uniform) {
  std::lognormal_distribution tailed(6.5, 1.3);
  std::uniform_real_distribution uniform(1.0, 8192.0);
  StepSamples samples;
  for (int index = 0; index < rank_count * each; ++index) {
    const double length =
        std::min(std::ceil(is_uniform ? uniform(random) : tailed(random)), 8192.0);
    samples.costs.push_back(length + length * length / 50'000);
    samples.homes.push_back(index / each);
    samples.bytes.push_back(static_cast<int64_t>(length));
  }
  return samples;
}

std::vector<int> longest_first_greedy(const std::vector<double>& costs, int rank_count) {
  std::vector<int> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int sample) { return costs[sample]; });
  std::vector<double> loads(rank_count);
  std::vector<int> ranks(costs.size());
  for (const int sample : order) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += costs[sample];
    ranks[sample] = static_cast<int>(lightest - loads.begin());
  }
  return ranks;
}

double slowest_of(const StepSamples& samples, const std::vector<int>& ranks, int rank_count) {
  return std::ranges::max(loads_of_ranks(samples.costs, ranks, rank_count));
}

int64_t bytes_moved_by(const StepSamples& samples, const std::vector<int>& ranks) {
  int64_t moved = 0;
  for (size_t index = 0; index < ranks.size(); ++index)
    moved += ranks[index] == samples.homes[index] ? 0 : samples.bytes[index];
  return moved;
}

constexpr double kSumRounding = 1 + 1e-12;

TEST(Balance, BeatsGreedyInTimeAndInBytes) {
  std::mt19937 random(1);
  for (const bool is_uniform : {false, true}) {
    for (const int rank_count : {2, 3, 8, 64, 1024}) {
      const int trials = std::max(2, 256 / rank_count);
      double excess = 0;
      int64_t moved = 0;
      int64_t moved_by_greedy = 0;
      for (int trial = 0; trial < trials; ++trial) {
        const StepSamples samples = drawn_step(random, rank_count, 8 + trial % 3, is_uniform);
        const auto greedy = longest_first_greedy(samples.costs, rank_count);
        const double ours = slowest_of(samples, balance_samples(samples, rank_count), rank_count);
        ASSERT_LE(ours, slowest_of(samples, greedy, rank_count) * kSumRounding);
        const double mean = std::reduce(samples.costs.begin(), samples.costs.end()) / rank_count;
        excess += ours / std::max(mean, std::ranges::max(samples.costs)) - 1;

        const auto tolerant = balance_samples(samples, rank_count, {0.01});
        const auto unhindered = balance_samples({samples.costs}, rank_count);
        ASSERT_LE(slowest_of(samples, tolerant, rank_count),
                  slowest_of(samples, unhindered, rank_count) * 1.01 * kSumRounding);
        moved += bytes_moved_by(samples, tolerant);
        moved_by_greedy += bytes_moved_by(samples, greedy);
      }
      EXPECT_LT(excess / trials, 0.002) << rank_count << " ranks";
      EXPECT_LE(2 * moved, moved_by_greedy) << rank_count << " ranks";
    }
  }
}

TEST(Balance, TakesTiesZerosAndIdleRanks) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 3000; ++trial) {
    const int rank_count = 1 + static_cast<int>(random() % 6);
    StepSamples samples;
    for (auto count = random() % 14; count > 0; --count) {
      samples.costs.push_back(static_cast<double>(random() % 5));
      samples.homes.push_back(static_cast<int>(random() % rank_count));
      samples.bytes.push_back(static_cast<int64_t>(random() % 3));
    }
    const auto ranks = balance_samples(samples, rank_count);
    ASSERT_EQ(ranks.size(), samples.costs.size());
    for (const int rank : ranks) ASSERT_TRUE(rank >= 0 && rank < rank_count);
    for (const auto& rival : {samples.homes, longest_first_greedy(samples.costs, rank_count)})
      ASSERT_LE(slowest_of(samples, ranks, rank_count), slowest_of(samples, rival, rank_count));
  }
}

TEST(Balance, MovesNothingForASmallGain) {
  const StepSamples samples{{50, 50, 2, 2, 96}, {0, 0, 0, 0, 1}, {1, 1, 1, 1, 1}};
  EXPECT_EQ(balance_samples(samples, 2, {0, 0.05}), samples.homes);
  EXPECT_EQ(balance_samples(samples, 2, {0, 0.03}), (std::vector{0, 0, 1, 1, 1}));
}

TEST(Balance, RefusesNonsense) {
  for (const double cost : {-1.0, std::nan(""), HUGE_VAL})
    EXPECT_THROW(balance_samples({{1, cost}}, 2), Error);
  EXPECT_THROW(balance_samples({{1}}, 0), Error);
  EXPECT_THROW(balance_samples({{1}, {2}, {1}}, 2), Error);
  EXPECT_THROW(balance_samples({{1, 1}, {0}, {1}}, 2), Error);
  EXPECT_THROW(balance_samples({{1}}, 2, {-0.1}), Error);
}

TEST(Bins, HoldEachSampleOnceWithinEveryBudget) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<BinBudget> budgets{{"tokens", 100}, {"patches", 1 + trial % 40}};
    const size_t count = random() % 200;
    for (auto& [name, limit, amounts] : budgets) {
      while (amounts.size() < count)
        amounts.push_back(static_cast<int64_t>(random()) % (limit + 1));
    }
    std::vector<int> uses(count);
    for (const std::vector<int>& bin : pack_into_bins(budgets)) {
      for (const int sample : bin) ++uses[sample];
      for (const BinBudget& budget : budgets) {
        int64_t held = 0;
        for (const int sample : bin) held += budget.amounts[sample];
        ASSERT_LE(held, budget.limit);
      }
    }
    ASSERT_EQ(uses, std::vector(count, 1));
  }
}

TEST(Bins, AreFilled) {
  const std::vector<std::vector<int>> expected{{0, 3}, {1, 2, 4}};
  EXPECT_EQ(pack_into_bins({{"tokens", 10, {3, 5, 4, 7, 1}}}), expected);
  EXPECT_THROW(pack_into_bins({{"tokens", 10, {11}}}), Error);
}

TEST(Shuffle, IsAPermutationThatEachSeedAndPassChanges) {
  const auto order_of = [](int64_t count, uint64_t seed, uint64_t pass) {
    Shape order(count);
    for (int64_t at = 0; at < count; ++at) order[at] = shuffled_index(at, count, seed, pass);
    return order;
  };
  for (const int64_t count : {1, 2, 3, 63, 64, 65, 1000}) {
    Shape order = order_of(count, 5, 0);
    std::ranges::sort(order);
    for (int64_t at = 0; at < count; ++at) ASSERT_EQ(order[at], at);
  }
  EXPECT_NE(order_of(20, 0, 0), order_of(20, 1, 0));
  EXPECT_NE(order_of(20, 0, 1), order_of(20, 1, 0));
  // Saved positions mean this order.
  EXPECT_EQ(order_of(8, 0, 0), (Shape{1, 0, 4, 5, 3, 6, 2, 7}));
}

}  // namespace
}  // namespace shardwright
