#include "shardwright/core/planner/collective_list.h"

#include <algorithm>
#include <cmath>

#include "shardwright/core/rules/call.h"

namespace shardwright {

CollectiveList::CollectiveList(Mesh mesh, int rank)
    : mesh_(std::move(mesh)), rank_(rank), coordinate_(required(mesh_.coordinate_of(rank))) {}

void CollectiveList::add(std::string_view kind, const Parts& parts, double bytes,
                         const char* degree, int64_t count) {
  auto group = std::ranges::find(groups_, parts, [](const auto& known) { return known.first; });
  if (group == groups_.end()) {
    group = groups_.emplace(group, parts, mesh_.ranks_along(parts, coordinate_));
    std::ranges::sort(group->second);
  }
  add_among(kind, group->second, bytes, degree, count);
}

void CollectiveList::add_among(std::string_view kind, const std::vector<int>& ranks, double bytes,
                               const char* degree, int64_t count) {
  const int64_t size = std::llround(bytes);
  // A rank that exchanges nothing cannot know that the others do not either.
  const bool is_same_on_all =
      kind == "all_gather" || kind == "all_reduce" || kind == "reduce_scatter";
  if (ranks.size() < 2 || count == 0 || (size == 0 && is_same_on_all)) return;
  auto known = std::ranges::find_if(collectives_, [&](const PricedCollective& other) {
    return other.bytes == size && other.kind == kind && other.ranks == ranks;
  });
  if (known == collectives_.end())
    known = collectives_.insert(known, {std::string(kind), ranks, size, 0, degree});
  known->count += count;
}

}  // namespace shardwright
