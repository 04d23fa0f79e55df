#include "shardwright/core/sharding/flat.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

int64_t equal_piece_size(int64_t total, int count, int64_t alignment) {
  return round_up(total, count * alignment) / count;
}

}  // namespace

AxisPart free_part_of(const AxisPart& shards, const Parts& taken) {
  const Parts free = without(simplified({shards}), taken).value_or(Parts{});
  return free.empty() ? AxisPart{} : std::ranges::max(free, {}, &AxisPart::size);
}

std::vector<LayoutRef> flatten_over(const std::vector<LayoutRef>& layouts, const AxisPart& shards,
                                    int64_t alignment) {
  const AxisPart part = free_part_of(shards, layouts.at(0)->split_parts());
  if (part.size == 1) return layouts;
  int64_t total = 0;
  for (const LayoutRef& layout : layouts)
    total += round_up(layout->largest_local_count(), alignment);
  const int64_t piece_size = equal_piece_size(total, part.size, alignment);
  std::vector<LayoutRef> flattened;
  int64_t begin = 0;
  for (const LayoutRef& layout : layouts) {
    if (layout->ragged() || !layout->pending().empty())
      fail("a parameter that is ragged or pending cannot be sharded again");
    const int64_t end = begin + layout->largest_local_count();
    Shape units;
    for (int position = 0; position < part.size; ++position) {
      const Range piece{position * piece_size, (position + 1) * piece_size};
      units.push_back(
          std::max<int64_t>(std::min(end, piece.end) - std::max(begin, piece.begin), 0));
    }
    flattened.push_back(Layout::make(layout->dims(), {},
                                     Ragged{part, static_cast<int>(layout->dims().size()), units}));
    begin = round_up(end, alignment);
  }
  return flattened;
}

FlatBuffer lay_out_flat(const std::vector<LayoutRef>& flattened, Coordinate coordinate,
                        int64_t alignment) {
  FlatBuffer buffer{{}, {0}};
  int64_t total = 0;
  for (const LayoutRef& layout : flattened) {
    buffer.tensors.push_back({total, total + element_count(layout->block_shape(coordinate))});
    total = round_up(buffer.tensors.back().end, alignment);
  }
  const std::optional<Ragged>& ragged = flattened.at(0)->ragged();
  const int count = ragged ? ragged->part.size : 1;
  const int64_t piece_size = equal_piece_size(total, count, alignment);
  bool are_equal = true;
  for (int position = 0; position < count; ++position) {
    if (ragged) move_to(coordinate, {ragged->part}, position);
    int64_t end = buffer.bounds.back();
    for (size_t index = 0; index < flattened.size(); ++index) {
      const Range own = flattened[index]->ragged_range(coordinate);
      if (own.size() == 0) continue;
      end = buffer.tensors[index].begin + own.end;
      are_equal = are_equal && end - own.size() >= position * piece_size &&
                  end <= (position + 1) * piece_size;
    }
    buffer.bounds.push_back(end);
  }
  buffer.bounds.back() = total;
  for (int position = 0; are_equal && position <= count; ++position)
    buffer.bounds[position] = position * piece_size;
  return buffer;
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
