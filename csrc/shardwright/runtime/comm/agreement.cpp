#include "shardwright/runtime/comm/agreement.h"

#include "shardwright/runtime/comm/agreement_tree.h"
#include "shardwright/runtime/comm/purpose.h"

namespace shardwright {
namespace {

std::atomic<int64_t> agreements_so_far = 0;

}  // namespace

Outcome agree(Communicator& job, const std::vector<int>& ranks, Vote vote, std::string_view use) {
  const PurposeScope purpose({use});
  const AgreementTree& tree = job.tree(ranks);
  if (ranks.size() > 1) ++agreements_so_far;
  if (job.is_rehearsal()) {
    const std::vector<std::string> own = vote.gathered;
    for (size_t peer = 1; peer < ranks.size(); ++peer)
      vote.gathered.insert(vote.gathered.end(), own.begin(), own.end());
  }
  return tree.agree(std::move(vote), use);
}

int64_t agreement_count() { return agreements_so_far; }

}  // namespace shardwright
