#include "shardwright/core/balance/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>
#include <set>

#include "shardwright/core/balance/trades.h"
#include "shardwright/core/error.h"

// Below `balance_samples`, samples are ordered by falling cost.

namespace shardwright {
namespace {

using RankOfSample = std::vector<int>;
using RanksByLoad = std::set<std::pair<double, int>>;

// Closer to the lower bound than this, no step would be measurably faster.
constexpr double kNegligibleExcess = 1e-4;
constexpr int kRoomyRanksTried = 16;

void check_step_samples(const StepSamples& samples, int rank_count, const BalanceOptions& options) {
  if (rank_count < 1) fail("cannot balance over ", rank_count, " ranks");
  for (const auto& [name, value] :
       {std::pair("tolerance", options.tolerance), std::pair("min_gain", options.min_gain)}) {
    if (!(value >= 0 && value <= 1)) fail(name, " is a fraction from 0 to 1, not ", value);
  }
  double total = 0;
  for (size_t index = 0; index < samples.costs.size(); ++index) {
    const double cost = samples.costs[index];
    total += cost;
    if (cost < 0 || !std::isfinite(total))
      fail("sample ", index, " costs ", cost, ", but costs must be finite and not negative");
  }
  if (samples.bytes.size() != samples.homes.size() ||
      (!samples.homes.empty() && samples.homes.size() != samples.costs.size())) {
    fail("there are ", samples.costs.size(), " costs, but ", samples.homes.size(), " ranks and ",
         samples.bytes.size(), " sizes");
  }
  for (size_t index = 0; index < samples.homes.size(); ++index) {
    if (samples.homes[index] < 0 || samples.homes[index] >= rank_count)
      fail("sample ", index, " is on rank ", samples.homes[index], ", but there are ", rank_count);
    if (samples.bytes[index] < 0) fail("sample ", index, " has a negative size");
  }
}

double slowest_load(const StepSamples& samples, const RankOfSample& ranks, int rank_count) {
  return std::ranges::max(loads_of_ranks(samples.costs, ranks, rank_count));
}

RankOfSample deal_longest_first(const std::vector<double>& costs, int rank_count) {
  std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>>
      loads;
  for (int rank = 0; rank < rank_count; ++rank) loads.emplace(0, rank);
  RankOfSample ranks;
  ranks.reserve(costs.size());
  for (const double cost : costs) {
    const auto [load, rank] = loads.top();
    loads.pop();
    loads.emplace(load + cost, rank);
    ranks.push_back(rank);
  }
  return ranks;
}

// A sample stays if its rank still has room under `target`. Otherwise it goes where it displaces
// nothing, or else the least, and the smaller samples that it displaces move on in their turn.
RankOfSample deal_near_home(const StepSamples& samples, int rank_count, double target) {
  std::vector<double> placed(rank_count);
  // Counts the samples that have yet to be placed at their homes.
  std::vector<double> expected = loads_of_ranks(samples.costs, samples.homes, rank_count);
  RanksByLoad by_expected;
  for (int rank = 0; rank < rank_count; ++rank) by_expected.emplace(expected[rank], rank);
  const auto expect_more = [&](int rank, double cost) {
    by_expected.erase({expected[rank], rank});
    by_expected.emplace(expected[rank] += cost, rank);
  };
  const auto other_rank_for = [&](double cost) {
    const auto beyond = by_expected.upper_bound({target - cost, rank_count});
    if (beyond != by_expected.begin()) return std::prev(beyond)->second;
    int tries = kRoomyRanksTried;
    for (const auto& [load, rank] : by_expected) {
      if (placed[rank] + cost <= target) return rank;
      if (--tries == 0) break;
    }
    return by_expected.begin()->second;
  };
  RankOfSample ranks = samples.homes;
  for (size_t sample = 0; sample < ranks.size(); ++sample) {
    const double cost = samples.costs[sample];
    int& rank = ranks[sample];
    if (placed[rank] + cost > target) {
      expect_more(rank, -cost);
      rank = other_rank_for(cost);
      expect_more(rank, cost);
    }
    placed[rank] += cost;
  }
  return ranks;
}

// Ranks are alike, so each share can go to the rank that already holds most of it.
RankOfSample renamed_after_homes(const StepSamples& samples, RankOfSample ranks, int rank_count) {
  struct Overlap {
    std::pair<int, int> share_and_home;
    int64_t bytes;
  };
  std::vector<Overlap> singles;
  singles.reserve(ranks.size());
  for (size_t sample = 0; sample < ranks.size(); ++sample)
    singles.push_back({{ranks[sample], samples.homes[sample]}, samples.bytes[sample]});
  std::ranges::sort(singles, {}, &Overlap::share_and_home);
  std::vector<Overlap> overlaps;
  for (const Overlap& single : singles) {
    if (overlaps.empty() || overlaps.back().share_and_home != single.share_and_home)
      overlaps.push_back({single.share_and_home, 0});
    overlaps.back().bytes += single.bytes;
  }
  std::ranges::stable_sort(overlaps, std::greater(), &Overlap::bytes);
  std::vector<int> names(rank_count, -1);
  std::vector<bool> is_taken(rank_count);
  for (const Overlap& overlap : overlaps) {
    const auto [share, home] = overlap.share_and_home;
    if (names[share] >= 0 || is_taken[home]) continue;
    names[share] = home;
    is_taken[home] = true;
  }
  int unused = 0;
  for (int& name : names) {
    if (name >= 0) continue;
    while (is_taken[unused]) ++unused;
    name = unused++;
  }
  for (int& rank : ranks) rank = names[rank];
  return ranks;
}

// Undoes the moves that `target` has room for, and gives the bytes that still move.
int64_t send_samples_home(const StepSamples& samples, int rank_count, double target,
                          RankOfSample& ranks) {
  std::vector<double> loads = loads_of_ranks(samples.costs, ranks, rank_count);
  int64_t moved = 0;
  for (size_t sample = 0; sample < ranks.size(); ++sample) {
    const int home = samples.homes[sample];
    if (ranks[sample] == home) continue;
    if (loads[home] + samples.costs[sample] > target) {
      moved += samples.bytes[sample];
      continue;
    }
    loads[ranks[sample]] -= samples.costs[sample];
    loads[home] += samples.costs[sample];
    ranks[sample] = home;
  }
  return moved;
}

RankOfSample balance_ordered(const StepSamples& samples, int rank_count,
                             const BalanceOptions& options) {
  const double total = std::accumulate(samples.costs.begin(), samples.costs.end(), 0.0);
  const double bound = std::max(total / rank_count, samples.costs[0]);
  RankOfSample fastest = deal_longest_first(samples.costs, rank_count);
  trade_samples({samples.costs}, rank_count, bound * (1 + kNegligibleExcess), fastest);
  if (samples.homes.empty()) return fastest;

  const double least = slowest_load(samples, fastest, rank_count);
  const double target = least * (1 + options.tolerance);
  const double before = slowest_load(samples, samples.homes, rank_count);
  if (before <= target || before - least < options.min_gain * before) return samples.homes;

  fastest = renamed_after_homes(samples, std::move(fastest), rank_count);
  const int64_t moved = send_samples_home(samples, rank_count, target, fastest);
  RankOfSample near_home = deal_near_home(samples, rank_count, target);
  trade_samples(samples, rank_count, target, near_home);
  const bool is_better = slowest_load(samples, near_home, rank_count) <= target &&
                         send_samples_home(samples, rank_count, target, near_home) < moved;
  return is_better ? near_home : fastest;
}

}  // namespace

std::vector<double> loads_of_ranks(std::span<const double> costs, std::span<const int> ranks,
                                   int rank_count) {
  std::vector<double> loads(rank_count);
  for (size_t sample = 0; sample < costs.size(); ++sample) loads[ranks[sample]] += costs[sample];
  return loads;
}

std::vector<int> balance_samples(const StepSamples& samples, int rank_count,
                                 const BalanceOptions& options) {
  check_step_samples(samples, rank_count, options);
  if (samples.costs.empty()) return {};
  std::vector<std::pair<double, int>> order;
  order.reserve(samples.costs.size());
  for (const double cost : samples.costs) order.emplace_back(-cost, static_cast<int>(order.size()));
  std::ranges::sort(order);
  StepSamples ordered;
  for (const auto& [negated_cost, sample] : order) {
    ordered.costs.push_back(-negated_cost);
    if (samples.homes.empty()) continue;
    ordered.homes.push_back(samples.homes[sample]);
    ordered.bytes.push_back(samples.bytes[sample]);
  }
  const RankOfSample found = balance_ordered(ordered, rank_count, options);
  RankOfSample ranks(order.size());
  for (size_t place = 0; place < order.size(); ++place) ranks[order[place].second] = found[place];
  return ranks;
}

}  // namespace shardwright
