#include "shardwright/core/search/strategies.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "graphs.h"
#include "shardwright/core/planner/model.h"
#include "shardwright/core/search/elimination.h"
#include "shardwright/core/search/greedy.h"

namespace shardwright::testing {
namespace {

// Chains, forks, joins, parallel edges and nodes on their own.
Choices random_choices(std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  std::uniform_real_distribution<double> amount(0, 10);
  Choices choices;
  for (int node = 0, count = 2 + below(7); node < count; ++node) {
    std::vector<Price>& options = choices.nodes.emplace_back().options;
    for (int option = below(4); option >= 0; --option)
      options.push_back({amount(random), amount(random)});
    for (int edge = node == 0 ? 0 : below(4); edge > 0; --edge) {
      Choices::Edge& own = choices.edges.emplace_back(Choices::Edge{below(node), node});
      if (below(2) == 0) std::swap(own.first, own.second);
      own.seconds.resize(static_cast<size_t>(choices.option_count(own.first)) *
                         choices.option_count(own.second));
      for (double& seconds : own.seconds) seconds = below(3) == 0 ? 0 : amount(random);
    }
  }
  return choices;
}

std::vector<Price> all_prices(const Choices& choices) {
  std::vector<Price> prices;
  Picks picks(choices.nodes.size());
  for (int node = 0; node < std::ssize(picks);) {
    prices.push_back(choices.price_of(picks));
    for (node = 0; node < std::ssize(picks) && ++picks[node] == choices.option_count(node); ++node)
      picks[node] = 0;
  }
  return prices;
}

TEST(DynamicProgramming, EqualsBruteForceUnderAnyLimit) {
  std::mt19937 random(7);
  int binding_limits = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const Choices choices = random_choices(random);
    const std::vector<Price> prices = all_prices(choices);
    const double leanest = std::ranges::min(prices, {}, &Price::bytes).bytes;
    const Price fastest = std::ranges::min(prices, {}, &Price::seconds);
    for (const double share : {-0.5, 0.1, 0.35, 0.6, 0.9, 1.5}) {
      const double limit = leanest + share * (fastest.bytes - leanest);
      const double allowed = std::max(limit, leanest) + 1e-9;
      const Price best = std::ranges::min(prices, {}, [&](const Price& price) {
        return std::pair(price.bytes > allowed, price.seconds);
      });
      const Price found = choices.price_of(fastest_picks_within(choices, limit));
      ASSERT_LE(found.bytes, allowed) << trial;
      ASSERT_NEAR(found.seconds, best.seconds, 1e-9) << trial << " " << share;
      binding_limits += best.seconds > fastest.seconds ? 1 : 0;
    }
  }
  EXPECT_GT(binding_limits, 1000);
}

TEST(DynamicProgramming, GivesAGoodAnswerWhereTablesWouldBeTooLarge) {
  std::mt19937 random(1);
  Choices choices;
  for (int node = 0; node < 14; ++node) {
    choices.nodes.push_back({std::vector<Price>(6, {1, 1})});
    for (int other = 0; other < node; ++other) {
      std::vector<double>& seconds = choices.edges.emplace_back(Choices::Edge{other, node}).seconds;
      while (seconds.size() < 36) seconds.push_back(static_cast<double>(random() % 10));
    }
  }
  EXPECT_LE(choices.price_of(cheapest_picks(choices, 0)).seconds,
            choices.price_of(cut_from_heaviest(choices, 0)).seconds);
}

class LlamaBlock : public ::testing::TestWithParam<std::tuple<int, int64_t>> {
 protected:
  static PlannedModel model_of(const LlamaSize& size) {
    auto [graph, calls] = llama_blocks(size);
    return {std::move(graph), std::move(calls), {}, {}};
  }

  Price price_of(const TensorPlan& plan) {
    return pricing_.price_of(model_.usage(), plan,
                             model_.traced("", plan, cluster_.network)->trace);
  }

  int tp_ = std::get<0>(GetParam());
  PlannedModel model_ = model_of({2, 48, std::get<1>(GetParam())});
  Cluster cluster_ = gpu_cluster();
  Pricing pricing_{cluster_, {tp_, 1, tp_}, 2, 4, 9, 1, 1e-11};
  TensorPlan megatron_ = model_.megatron(tp_, cluster_.network)->plan;
};

TEST_P(LlamaBlock, EachStrategyCostsNoMoreThanMegatron) {
  const Price usual = price_of(megatron_);
  // Propagation is told of one product in the attention and one in the MLP.
  const Annotations none;
  const Annotations seeds{{{1, megatron_.parameters[1]}, {6, megatron_.parameters[6]}}};
  for (const Method method : {Method::kDynamic, Method::kRecursive, Method::kPropagation}) {
    const SplitSearch search{model_.places(), pricing_,
                             method == Method::kPropagation ? seeds : none};
    const Price found = price_of(search_splits(search, method, usual.bytes));
    EXPECT_LE(found.seconds, usual.seconds * (1 + 1e-9)) << static_cast<int>(method);
    EXPECT_LE(found.bytes, usual.bytes * (1 + 1e-9)) << static_cast<int>(method);
  }
}

TEST_P(LlamaBlock, ALowerLimitIsMetBySplittingActivations) {
  const Annotations none;
  const SplitSearch search{model_.places(), pricing_, none};
  const TensorPlan by_tokens = with_split_activations(model_.places(), megatron_);
  EXPECT_EQ(by_tokens.parameters, megatron_.parameters);
  const Price lean = price_of(by_tokens);
  EXPECT_LT(lean.bytes, 0.99 * price_of(megatron_).bytes);
  for (const Method method : {Method::kDynamic, Method::kRecursive})
    EXPECT_LE(price_of(search_splits(search, method, lean.bytes)).bytes, lean.bytes * (1 + 1e-9))
        << static_cast<int>(method);
}

INSTANTIATE_TEST_SUITE_P(Ranks, LlamaBlock,
                         ::testing::Combine(::testing::Values(2, 3, 4, 8),
                                            ::testing::Values(2, 24)));

}  // namespace
}  // namespace shardwright::testing
