#pragma once

#include <cstddef>
#include <limits>
#include <vector>

namespace shardwright {

// What one rank can send, and receive at the same time, over one kind of connection.
struct Link {
  double latency_seconds = 0;
  double bytes_per_second = 0;
};

// A cluster's links, from the fastest to the slowest.
struct Network {
  // It joins blocks of this many consecutive ranks. The last level joins all, whatever it says.
  struct Level {
    int rank_count = std::numeric_limits<int>::max();
    Link link;
  };

  // The first is a host.
  std::vector<Level> levels;
  // Without it, a move that would be an all-to-all gathers and slices.
  bool has_all_to_all = true;

  // The nearest level that joins two ranks.
  size_t level_between(int first, int second) const;
  bool share_host(int first, int second) const {
    return first / levels[0].rank_count == second / levels[0].rank_count;
  }
};

// What dispatch assumes: links in the range of NVLink within a host and InfiniBand between hosts.
// Its choices depend on their ratios more than on their values.
Network network_of_hosts(int ranks_per_host);
const Network& one_host();
// What dispatch assumes on a cluster with this network.
Network dispatch_network(const Network& actual);

// How long the busiest rank takes.
struct Cost {
  // Plans are chosen for this size, so that one plan serves every dtype.
  static constexpr int kNominalElementSize = 4;

  double latency_seconds = 0;
  // For elements of one byte.
  double transfer_seconds = 0;

  double seconds(double element_size = kNominalElementSize) const {
    return latency_seconds + transfer_seconds * element_size;
  }
};

// By level, how many members of a group it joins to one of them, that one included.
using Reach = std::vector<int>;

Reach reach_of(const std::vector<int>& members, const Network& network);
// Of the worst placed among the groups of `count` ranks, `stride` apart, that fill a job.
Reach reach_of(int count, int stride, int job_size, const Network& network);

// For messages to `peer_count` ranks, with this many elements over each level.
Cost message_cost(const std::vector<double>& elements, int peer_count, const Network& network);

// For each element of an all-gather's result or of a reduce-scatter's input. An all-reduce is both.
Cost gather_cost(const Reach& reach, const Network& network);
// For each element of a rank's input.
Cost all_to_all_cost(const Reach& reach, const Network& network);
// For each element that a rank sends to the farthest member.
Cost send_cost(const Reach& reach, const Network& network);

}  // namespace shardwright
