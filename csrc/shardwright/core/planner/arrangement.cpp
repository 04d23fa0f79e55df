#include "shardwright/core/planner/arrangement.h"

#include <algorithm>
#include <set>

namespace shardwright {

int Arrangement::size_of(Axis axis) const {
  return std::array{degrees.pp, degrees.dp, degrees.fsdp, degrees.tp}[static_cast<size_t>(axis)];
}

AxisPlace Arrangement::place_of(Axis axis) const {
  int stride = 1;
  for (auto inner = order.rbegin(); *inner != axis; ++inner) stride *= size_of(*inner);
  return {size_of(axis), stride, rank_count()};
}

int Arrangement::position_of(int rank, Axis axis) const {
  return rank / place_of(axis).stride % size_of(axis);
}

std::vector<int> Arrangement::ranks_along(int rank, Axis axis) const {
  const int stride = place_of(axis).stride;
  const int first = rank - position_of(rank, axis) * stride;
  std::vector<int> ranks(size_of(axis));
  for (int position = 0; position < size_of(axis); ++position)
    ranks[position] = first + position * stride;
  return ranks;
}

std::vector<Arrangement> arrangements_of(const Degrees& degrees, const Network& network) {
  std::vector<Arrangement> all;
  std::set<std::vector<Reach>> seen;
  Arrangement arrangement{degrees};
  Order& order = arrangement.order;
  for (bool has_more = true; has_more; has_more = std::ranges::next_permutation(order).found) {
    // Shards talk in every micro-batch, and their replicas once in a step.
    if (std::ranges::find(order, Axis::kData) > std::ranges::find(order, Axis::kShard)) continue;
    std::vector<Reach> reaches;
    for (const Axis axis : kUsualOrder)
      reaches.push_back(arrangement.place_of(axis).reach(network));
    if (seen.insert(reaches).second) all.push_back(arrangement);
  }
  return all;
}

}  // namespace shardwright
