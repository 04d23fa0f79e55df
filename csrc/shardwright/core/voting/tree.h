#pragma once

#include <vector>

namespace shardwright {

// The most ranks of one host that report to their first one, that one included.
inline constexpr int kMostRanksInHostBranch = 16;
// The most hosts that report to one rank.
inline constexpr int kMostChildHosts = 8;

// A parent, followed by its children.
using Branch = std::vector<int>;

// Lays a tree over ascending `ranks`, first within each host and then between the hosts' first
// ranks. A rank is in three branches at most, and its subtree is the run of `ranks` that it begins.
// The branches of which it is the parent come before the one in which it is a child.
//
// Six ranks on three hosts give [0, 1], [2, 3], [4, 5], [0, 2, 4].
std::vector<Branch> tree_branches(const std::vector<int>& ranks, int ranks_per_host);

}  // namespace shardwright
