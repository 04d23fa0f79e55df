#include "shardwright/core/planner/arrangement.h"

#include <algorithm>
#include <set>

namespace shardwright {

int Arrangement::size_of(Axis axis) const {
  return std::array{degrees.pp, degrees.dp, degrees.shard_count(),
                    degrees.tp}[static_cast<size_t>(axis)];
}

AxisPlace Arrangement::place_of(Axis axis) const {
  int stride = 1;
  for (auto inner = order.rbegin(); *inner != axis; ++inner) stride *= size_of(*inner);
  return {size_of(axis), stride, rank_count()};
}

AxisPlace Arrangement::place_in_shard_axis(int size, int stride) const {
  return {size, stride * place_of(Axis::kShard).stride, rank_count()};
}

double Arrangement::share_of_experts(int64_t count) const {
  const int64_t most = (count + degrees.ep - 1) / degrees.ep;
  return count == 0 ? 1 : static_cast<double>(most) / static_cast<double>(count);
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

Mesh Arrangement::mesh_at(int place) const {
  std::vector<int> ranks;
  for (const int copy : ranks_along(place * place_of(Axis::kPipeline).stride, Axis::kData)) {
    for (const int shard : ranks_along(copy, Axis::kShard))
      std::ranges::copy(ranks_along(shard, Axis::kTensor), std::back_inserter(ranks));
  }
  return {{degrees.dp * degrees.shard_count(), degrees.tp}, std::move(ranks)};
}

std::vector<Arrangement> arrangements_of(const Degrees& degrees, const Network& network) {
  std::vector<Arrangement> all;
  std::set<std::vector<Reach>> seen;
  Arrangement arrangement{degrees};
  Order& order = arrangement.order;
  for (bool has_more = true; has_more; has_more = std::ranges::next_permutation(order).found) {
    // Shards talk in every micro-batch, and their replicas once in a step.
    const auto gap = std::ranges::find(order, Axis::kShard) - std::ranges::find(order, Axis::kData);
    // The groups of cp's sums and of ep span both axes, and are priced as if those were one.
    if (gap < 0 || (gap > 1 && (degrees.cp > 1 || degrees.ep > 1))) continue;
    std::vector<Reach> reaches;
    for (const Axis axis : kUsualOrder)
      reaches.push_back(arrangement.place_of(axis).reach(network));
    if (seen.insert(reaches).second) all.push_back(arrangement);
  }
  return all;
}

}  // namespace shardwright
