#include "shardwright/core/balance/bins.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Bounds the search where the first budget has room in many bins and another in few.
constexpr int kBinsTried = 64;

void check_bin_budgets(const std::vector<BinBudget>& budgets) {
  if (budgets.empty()) fail("bins need a budget");
  for (const auto& [name, limit, amounts] : budgets) {
    if (amounts.size() != budgets[0].amounts.size())
      fail(name, " is known for ", amounts.size(), " of ", budgets[0].amounts.size(), " samples");
    for (const int64_t amount : amounts) {
      if (amount < 0 || amount > limit)
        fail("a sample has ", amount, " ", name, ", but a bin holds from 0 to ", limit);
    }
  }
}

}  // namespace

std::vector<std::vector<int>> pack_into_bins(const std::vector<BinBudget>& budgets) {
  check_bin_budgets(budgets);
  const Shape& amounts = budgets[0].amounts;
  std::vector<int> order(amounts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int sample) { return amounts[sample]; });

  std::vector<std::vector<int>> bins;
  // By bin, and then by budget.
  std::vector<Shape> rooms;
  std::set<std::pair<int64_t, size_t>> by_room;
  const auto bin_for = [&](int sample) {
    const auto has_room = [&](const BinBudget& budget, int64_t room) {
      return budget.amounts[sample] <= room;
    };
    auto entry = by_room.lower_bound({amounts[sample], 0});
    for (int tries = 0; entry != by_room.end() && tries < kBinsTried; ++entry, ++tries) {
      if (std::ranges::equal(budgets, rooms[entry->second], has_room))
        return by_room.extract(entry).value().second;
    }
    bins.emplace_back();
    rooms.emplace_back();
    for (const BinBudget& budget : budgets) rooms.back().push_back(budget.limit);
    return bins.size() - 1;
  };
  for (const int sample : order) {
    const size_t bin = bin_for(sample);
    bins[bin].push_back(sample);
    for (size_t index = 0; index < budgets.size(); ++index)
      rooms[bin][index] -= budgets[index].amounts[sample];
    by_room.emplace(rooms[bin][0], bin);
  }
  for (std::vector<int>& bin : bins) std::ranges::sort(bin);
  std::ranges::sort(bins);
  return bins;
}

}  // namespace shardwright
