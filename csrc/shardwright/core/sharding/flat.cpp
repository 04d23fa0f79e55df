#include "shardwright/core/sharding/flat.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {

AxisPart free_part_of(const AxisPart& shards, const Parts& taken) {
  const Parts free = without(simplified({shards}), taken).value_or(Parts{});
  return free.empty() ? AxisPart{} : std::ranges::max(free, {}, &AxisPart::size);
}

std::vector<LayoutRef> flatten_over(const std::vector<LayoutRef>& layouts, const AxisPart& shards) {
  const AxisPart part = free_part_of(shards, layouts.at(0)->split_parts());
  if (part.size == 1) return layouts;
  int64_t total = 0;
  for (const LayoutRef& layout : layouts) total += layout->largest_local_count();
  std::vector<LayoutRef> flattened;
  int64_t begin = 0;
  for (const LayoutRef& layout : layouts) {
    if (layout->ragged() || !layout->pending().empty())
      fail("a parameter that is ragged or pending cannot be sharded again");
    const int64_t end = begin + layout->largest_local_count();
    Shape units;
    for (int position = 0; position < part.size; ++position) {
      const Range piece = chunk(total, part.size, position);
      units.push_back(
          std::max<int64_t>(std::min(end, piece.end) - std::max(begin, piece.begin), 0));
    }
    flattened.push_back(Layout::make(layout->dims(), {},
                                     Ragged{part, static_cast<int>(layout->dims().size()), units}));
    begin = end;
  }
  return flattened;
}

Shape piece_bounds(const std::vector<LayoutRef>& flattened, const AxisPart& part,
                   Coordinate coordinate) {
  Shape bounds{0};
  for (int position = 0; position < part.size; ++position) {
    move_to(coordinate, {part}, position);
    bounds.push_back(bounds.back());
    for (const LayoutRef& layout : flattened)
      bounds.back() += layout->ragged_range(coordinate).size();
  }
  return bounds;
}

std::vector<int> deal_out_jobs(const std::vector<double>& costs, int rank_count) {
  std::vector<size_t> largest_first(costs.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater(), [&](size_t job) { return costs[job]; });
  std::vector<double> loads(rank_count);
  std::vector<int> ranks(costs.size());
  for (const size_t job : largest_first) {
    const auto least = std::ranges::min_element(loads);
    *least += costs[job];
    ranks[job] = static_cast<int>(least - loads.begin());
  }
  return ranks;
}

}  // namespace shardwright
