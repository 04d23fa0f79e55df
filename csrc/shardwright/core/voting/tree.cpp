#include "shardwright/core/voting/tree.h"

#include <algorithm>
#include <span>

namespace shardwright {
namespace {

// The first host is the parent, and the others are dealt evenly to its children.
void add_branches_between(std::span<const Branch> hosts, std::vector<Branch>& branches) {
  const auto others = hosts.subspan(1);
  const size_t child_count = std::min<size_t>(others.size(), kMostChildHosts);
  Branch branch{hosts[0][0]};
  for (size_t child = 0; child < child_count; ++child) {
    const size_t begin = child * others.size() / child_count;
    const size_t end = (child + 1) * others.size() / child_count;
    add_branches_between(others.subspan(begin, end - begin), branches);
    branch.push_back(others[begin][0]);
  }
  if (child_count > 0) branches.push_back(std::move(branch));
}

}  // namespace

std::vector<Branch> tree_branches(const std::vector<int>& ranks, int ranks_per_host) {
  std::vector<Branch> hosts;
  for (const int rank : ranks) {
    if (hosts.empty() || hosts.back()[0] / ranks_per_host != rank / ranks_per_host ||
        std::ssize(hosts.back()) == kMostRanksInHostBranch) {
      hosts.emplace_back();
    }
    hosts.back().push_back(rank);
  }
  std::vector<Branch> branches;
  for (const Branch& host : hosts) {
    if (host.size() > 1) branches.push_back(host);
  }
  if (!hosts.empty()) add_branches_between(hosts, branches);
  return branches;
}

}  // namespace shardwright
