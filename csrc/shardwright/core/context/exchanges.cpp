#include "shardwright/core/context/exchanges.h"

#include <algorithm>
#include <limits>

namespace shardwright {

std::array<DimLayout, 2> heads_dealt_out(const DimLayout& heads, int64_t groups,
                                         const Parts& parts) {
  const int64_t group_size = extent_of(heads) / groups;
  const std::vector<DimLayout> given =
      unflatten(heads, {groups, group_size})
          .value_or(std::vector<DimLayout>{{whole_factor(groups)}, {whole_factor(group_size)}});
  const auto further = [](const DimLayout& dim, const Parts& more) {
    return more.empty() ? dim : split_further(dim, more);
  };
  std::array<DimLayout, 2> best;
  int64_t fewest = std::numeric_limits<int64_t>::max();
  const int count = position_count(parts);
  for (int ways = 1; ways <= count; ++ways) {
    const auto cut = count % ways == 0 ? cut_parts(parts, ways) : std::nullopt;
    if (!cut) continue;
    std::array dealt{further(given[0], cut->first), further(given[1], cut->second)};
    const int64_t most = largest_local_extent(dealt[0]) * largest_local_extent(dealt[1]);
    if (most >= fewest) continue;
    fewest = most;
    best = std::move(dealt);
  }
  return best;
}

Range with_edge(const Shape& bounds, int position, int64_t reach) {
  return {std::max<int64_t>(bounds[position] - reach, 0), bounds[position + 1]};
}

int64_t edge_traffic(const Shape& bounds, int position, int64_t reach) {
  int64_t sent = 0;
  for (int later = position + 1; later + 1 < std::ssize(bounds); ++later) {
    const int64_t first = std::max(with_edge(bounds, later, reach).begin, bounds[position]);
    sent += std::max<int64_t>(bounds[position + 1] - first, 0);
  }
  return std::max(sent, bounds[position] - with_edge(bounds, position, reach).begin);
}

}  // namespace shardwright
