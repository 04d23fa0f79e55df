#pragma once

#include <limits>

namespace shardwright {

// What one rank can send, and receive at the same time, over one kind of connection.
struct Link {
  double latency_seconds = 0;
  double bytes_per_second = 0;
};

// A cluster's links. Consecutive ranks share a host. The defaults are in the range of NVLink within
// a host and InfiniBand between hosts; plans depend on their ratios more than on their values.
struct Network {
  int ranks_per_host = std::numeric_limits<int>::max();
  Link within_host{5e-6, 1e11};
  Link between_hosts{15e-6, 2.5e10};

  bool share_host(int first, int second) const {
    return first / ranks_per_host == second / ranks_per_host;
  }
};

}  // namespace shardwright
