#include "shardwright/core/balance/trades.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <set>

namespace shardwright {
namespace {

// What one side of a trade may give: one sample, up to two, or any subset. Each is tried only where
// the one before it has found nothing.
enum class BundleKind : uint8_t { kSingles, kPairs, kSubsets };

struct TradeRound {
  BundleKind kind;
  int partners;
};
constexpr std::array kTradeRounds{
    TradeRound{BundleKind::kSingles, 24}, TradeRound{BundleKind::kPairs, 24},
    TradeRound{BundleKind::kSingles, 1024}, TradeRound{BundleKind::kSubsets, 8}};
// Pairs and subsets come from this many of a rank's samples, spread over their range of costs.
constexpr size_t kPairedSamples = 24;
constexpr size_t kSubsetSamples = 10;
// Effort counts the bundles that have been looked at.
constexpr int64_t kBaseEffort = 200'000;
constexpr int64_t kEffortPerSample = 150;
constexpr int kFittingBundlesTried = 8;

struct Bundle {
  double cost = 0;
  // What giving it away adds to the bytes that move.
  int64_t bytes = 0;
  // One sample, or else a bit for each of the rank's spread samples.
  int sample = -1;
  uint32_t members = 0;
};

struct Offer {
  std::vector<int> spread;
  // By rising cost. The first is empty.
  std::vector<Bundle> bundles;
};

struct Trade {
  Bundle given;
  Bundle taken;
};

class SampleMarket {
 public:
  SampleMarket(const StepSamples& samples, int rank_count, double target, std::vector<int>& ranks)
      : samples_(samples),
        target_(target),
        ranks_(ranks),
        loads_(loads_of_ranks(samples.costs, ranks, rank_count)),
        held_(rank_count),
        effort_(kBaseEffort + kEffortPerSample * std::ssize(ranks)) {
    for (int sample = static_cast<int>(ranks.size()); sample-- > 0;)
      held_[ranks[sample]].push_back(sample);
    for (int rank = 0; rank < rank_count; ++rank) by_load_.emplace(loads_[rank], rank);
  }

  // False once there is no more to do.
  bool relieve_slowest() {
    const auto [load, slowest] = *by_load_.rbegin();
    return load > target_ && std::ranges::any_of(kTradeRounds, [&, rank = slowest](auto round) {
             return try_round(rank, round);
           });
  }

 private:
  bool try_round(int slow, TradeRound round) {
    for (const auto& entry : by_load_) {
      // A trade replaces the entry.
      const auto [load, fast] = entry;
      if (fast == slow || round.partners-- == 0 || effort_ < 0) break;
      const Offer given = offer_of(slow, fast, round.kind);
      const Offer taken = offer_of(fast, slow, round.kind);
      effort_ -= std::ssize(given.bundles) + std::ssize(taken.bundles);
      auto trade = cheapest_to_target(given, taken, loads_[slow], load);
      if (!trade) trade = most_even(given, taken, loads_[slow] - load);
      if (!trade) continue;
      hand_over(given, trade->given, slow, fast);
      hand_over(taken, trade->taken, fast, slow);
      return true;
    }
    return false;
  }

  Bundle single(int sample, int from, int to) const {
    if (samples_.homes.empty()) return {samples_.costs[sample], 0, sample};
    const int home = samples_.homes[sample];
    const int sign = static_cast<int>(home == from) - static_cast<int>(home == to);
    return {samples_.costs[sample], sign * samples_.bytes[sample], sample};
  }

  Offer offer_of(int from, int to, BundleKind kind) const {
    const std::vector<int>& held = held_[from];
    Offer offer{{}, {Bundle{}}};
    if (kind == BundleKind::kSingles) {
      for (const int sample : held) offer.bundles.push_back(single(sample, from, to));
      return offer;
    }
    const bool is_paired = kind == BundleKind::kPairs;
    const size_t count = std::min(held.size(), is_paired ? kPairedSamples : kSubsetSamples);
    for (size_t index = 0; index < count; ++index) {
      offer.spread.push_back(held[index * held.size() / count]);
      const Bundle added = single(offer.spread.back(), from, to);
      for (size_t known = offer.bundles.size(); known-- > 0;) {
        const Bundle base = offer.bundles[known];
        if (is_paired && (base.members & (base.members - 1)) != 0) continue;
        offer.bundles.push_back(
            {base.cost + added.cost, base.bytes + added.bytes, -1, base.members | (1U << index)});
      }
    }
    std::ranges::stable_sort(offer.bundles, {}, &Bundle::cost);
    return offer;
  }

  std::optional<Trade> cheapest_to_target(const Offer& given, const Offer& taken, double slow_load,
                                          double fast_load) const {
    std::optional<Trade> best;
    auto first = taken.bundles.begin();
    for (const Bundle& out : given.bundles) {
      while (first != taken.bundles.end() && fast_load + out.cost - first->cost > target_) ++first;
      for (auto in = first; in != taken.bundles.end() && in - first < kFittingBundlesTried; ++in) {
        if (slow_load - out.cost + in->cost > target_ || in->cost >= out.cost) break;
        if (!best || out.bytes + in->bytes < best->given.bytes + best->taken.bytes)
          best = {out, *in};
      }
    }
    return best;
  }

  static std::optional<Trade> most_even(const Offer& given, const Offer& taken, double gap) {
    std::optional<Trade> best;
    // A trade must narrow the gap by a part that rounding cannot account for.
    double least = gap * 0.999;
    size_t below = 0;
    for (const Bundle& out : given.bundles) {
      const size_t last = taken.bundles.size() - 1;
      while (below < last && taken.bundles[below + 1].cost <= out.cost - gap / 2) ++below;
      for (const size_t index : {below, std::min(below + 1, last)}) {
        const double left = std::abs(gap - 2 * (out.cost - taken.bundles[index].cost));
        if (left >= least) continue;
        least = left;
        best = {out, taken.bundles[index]};
      }
    }
    return best;
  }

  void hand_over(const Offer& offer, const Bundle& bundle, int from, int to) {
    const auto move = [&](int sample) {
      std::erase(held_[from], sample);
      held_[to].insert(std::ranges::lower_bound(held_[to], sample, std::greater()), sample);
      ranks_[sample] = to;
    };
    if (bundle.sample >= 0) move(bundle.sample);
    for (size_t index = 0; index < offer.spread.size(); ++index) {
      if ((bundle.members >> index & 1U) != 0) move(offer.spread[index]);
    }
    for (const auto& [rank, change] : {std::pair(from, -bundle.cost), std::pair(to, bundle.cost)}) {
      by_load_.erase({loads_[rank], rank});
      by_load_.emplace(loads_[rank] += change, rank);
    }
  }

  const StepSamples& samples_;
  double target_;
  std::vector<int>& ranks_;
  std::vector<double> loads_;
  // Each rank's samples, by rising cost.
  std::vector<std::vector<int>> held_;
  std::set<std::pair<double, int>> by_load_;
  int64_t effort_;
};

}  // namespace

void trade_samples(const StepSamples& samples, int rank_count, double target,
                   std::vector<int>& ranks) {
  SampleMarket market(samples, rank_count, target, ranks);
  while (market.relieve_slowest()) {
  }
}

}  // namespace shardwright
