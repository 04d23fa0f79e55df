#include "shardwright/core/voting/simulation.h"

#include <ctime>
#include <numeric>

#include "shardwright/core/voting/tally.h"
#include "shardwright/core/voting/tree.h"

namespace shardwright {
namespace {

double thread_cpu_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

struct SimulatedAgreement {
  template <typename Write, typename Read>
  void pass(int sender, const Write& write, int receiver, const Read& read) {
    const double start = thread_cpu_seconds();
    const std::string message = write(tallies[sender]);
    const double written = thread_cpu_seconds();
    read(tallies[receiver], message);
    loads[receiver].cpu_seconds += thread_cpu_seconds() - written;
    loads[sender].cpu_seconds += written - start;
    for (const int rank : {sender, receiver}) {
      loads[rank].bytes += std::ssize(message);
      loads[rank].messages += message.size() > kMessageHeadBytes ? 2 : 1;
    }
  }

  void pass_down_from(int parent, const std::function<void(int, Outcome)>& see) {
    for (size_t index = 0; index < children[parent].size(); ++index) {
      const int child = children[parent][index];
      pass(
          parent, [&](const Tally& tally) { return tally.message_to_child(index); }, child,
          std::mem_fn(&Tally::hear_from_parent));
      pass_down_from(child, see);
    }
    see(parent, tallies[parent].take_outcome());
  }

  std::vector<AgreementLoad> loads;
  std::vector<std::vector<int>> children;
  std::vector<Tally> tallies;
};

}  // namespace

std::vector<AgreementLoad> simulate_agreement(std::vector<Vote> votes, int ranks_per_host,
                                              const std::function<void(int, Outcome)>& see) {
  std::vector<int> ranks(votes.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  SimulatedAgreement job{std::vector<AgreementLoad>(ranks.size()),
                         std::vector<std::vector<int>>(ranks.size())};
  for (const int rank : ranks) job.tallies.emplace_back(rank, 0, std::move(votes[rank]));
  for (const Branch& branch : tree_branches(ranks, ranks_per_host)) {
    for (size_t index = 1; index < branch.size(); ++index) {
      job.children[branch[0]].push_back(branch[index]);
      job.pass(branch[index], std::mem_fn(&Tally::message_to_parent), branch[0],
               std::mem_fn(&Tally::add_child));
    }
  }
  if (!ranks.empty()) job.pass_down_from(0, see);
  return job.loads;
}

}  // namespace shardwright
