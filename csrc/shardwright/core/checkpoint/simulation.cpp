#include "shardwright/core/checkpoint/simulation.h"

#include "shardwright/core/layout/mesh.h"
#include "shardwright/core/voting/tally.h"
#include "shardwright/core/voting/tree.h"

namespace shardwright {

CheckpointRanks simulated_first_rank(int rank_count, int ranks_per_host, OtherRanks others,
                                     std::function<void(size_t)> count_bytes) {
  size_t child_count = 0;
  for (const Branch& branch : tree_branches(Mesh::of_shape({rank_count}).ranks(), ranks_per_host))
    child_count += branch[0] == 0 ? branch.size() - 1 : 0;
  auto join_votes = [child_count, others = std::move(others), count_bytes = std::move(count_bytes)](
                        const Vote& own, std::string_view use) {
    Tally tally(0, 0, own);
    for (size_t child = 0; child < child_count; ++child) {
      Vote vote{own.flags, std::vector<int64_t>(own.sums.size()), own.maxima};
      if (child == 0)
        std::tie(vote.sums, vote.gathered) = others(std::string(use), {own.sums, own.gathered});
      const std::string message = Tally(1, 0, std::move(vote)).message_to_parent();
      count_bytes(message.size());
      tally.add_child(message);
    }
    for (size_t child = 0; child < child_count; ++child)
      count_bytes(tally.message_to_child(child).size());
    return tally.take_outcome();
  };
  return {0, rank_count, "save a simulated job", std::move(join_votes), true};
}

}  // namespace shardwright
