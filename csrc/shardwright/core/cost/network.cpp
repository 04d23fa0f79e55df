#include "shardwright/core/cost/network.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace shardwright {

size_t Network::level_between(int first, int second) const {
  size_t level = 0;
  while (level + 1 < levels.size() &&
         first / levels[level].rank_count != second / levels[level].rank_count) {
    ++level;
  }
  return level;
}

Network network_of_hosts(int ranks_per_host) {
  return {{{ranks_per_host, {5e-6, 1e11}}, {.link = {15e-6, 2.5e10}}}};
}

const Network& one_host() {
  static const Network network = network_of_hosts(std::numeric_limits<int>::max());
  return network;
}

Network dispatch_network(const Network& actual) {
  return {one_host().levels, actual.has_all_to_all};
}

Reach reach_of(const std::vector<int>& members, const Network& network) {
  Reach reach(network.levels.size());
  for (const int member : members) {
    for (size_t level = network.level_between(member, members[0]); level < reach.size(); ++level)
      ++reach[level];
  }
  return reach;
}

Reach reach_of(int count, int stride, int job_size, const Network& network) {
  Reach reach(network.levels.size(), count);
  const int64_t span = int64_t{count} * stride;
  for (size_t level = 0; level + 1 < reach.size(); ++level) {
    const int block = network.levels[level].rank_count;
    if (block >= job_size) break;
    // Unless the groups tile the block, one of them lies across its edge.
    const bool straddles = span < block && block % span != 0;
    reach[level] = straddles ? (count + 1) / 2 : std::clamp(block / stride, 1, count);
    if (level > 0) reach[level] = std::max(reach[level], reach[level - 1]);
  }
  return reach;
}

// Messages are in flight together, so latency grows like the depth of a tree over the peers.
Cost message_cost(const std::vector<double>& elements, int peer_count, const Network& network) {
  Cost cost;
  size_t slowest = 0;
  for (size_t level = 0; level < elements.size(); ++level) {
    if (elements[level] > 0) slowest = level;
    cost.transfer_seconds += elements[level] / network.levels[level].link.bytes_per_second;
  }
  cost.latency_seconds = network.levels[slowest].link.latency_seconds *
                         static_cast<double>(std::bit_width(static_cast<unsigned>(peer_count)));
  return cost;
}

// Each element crosses into a block once, and the members there share that work.
Cost gather_cost(const Reach& reach, const Network& network) {
  std::vector<double> elements;
  double inner = 1;
  for (const int members : reach) {
    elements.push_back((members - inner) / (members * inner));
    inner = members;
  }
  return message_cost(elements, reach.back() - 1, network);
}

Cost all_to_all_cost(const Reach& reach, const Network& network) {
  std::vector<double> elements;
  double inner = 1;
  for (const int members : reach) {
    elements.push_back((members - inner) / reach.back());
    inner = members;
  }
  return message_cost(elements, reach.back() - 1, network);
}

Cost send_cost(const Reach& reach, const Network& network) {
  const Link& link = network.levels[std::ranges::find(reach, reach.back()) - reach.begin()].link;
  return {link.latency_seconds, 1 / link.bytes_per_second};
}

}  // namespace shardwright
