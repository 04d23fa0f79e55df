#pragma once

#include "shardwright/core/voting/vote.h"
#include "shardwright/runtime/comm/communicator.h"

namespace shardwright {

// This rank's connections in the tree over some ranks. Each branch of the tree is a small host
// group, so no process group grows with the job.
class AgreementTree {
 public:
  // Waits for this rank's parent and children to make their branches too.
  AgreementTree(Communicator& job, std::vector<int> ranks);

  Outcome agree(Vote vote, std::string_view use) const;
  // Returns whether all other ranks call this in time. If not, the tree is broken.
  bool meets_within(std::chrono::milliseconds limit) const;

 private:
  struct Neighbour {
    const Group* branch = nullptr;
    int rank = 0;
  };
  class Round;

  void abort() const;

  int rank_;
  const Monitor& monitor_;
  std::vector<int> ranks_;
  std::string name_;
  uint64_t ranks_hash_ = 0;
  std::vector<const Group*> branches_;
  std::optional<Neighbour> parent_;
  std::vector<Neighbour> children_;
};

}  // namespace shardwright
