#pragma once

#include <functional>
#include <stdexcept>
#include <string_view>

#include "shardwright/core/voting/vote.h"

namespace shardwright {

// A checkpoint could not be saved or loaded. Every rank throws it.
class CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// All ranks of a job, which save or load together and fail together.
struct CheckpointRanks {
  int rank = 0;
  int count = 1;
  // Completes "cannot ...", as in "save run/step-3".
  std::string activity;
  // The job's `agree`.
  std::function<Outcome(Vote, std::string_view use)> join_votes;
  // A simulated rank handles all metadata, but neither reads nor writes the tensors' values.
  bool is_simulated = false;

  // Joins the votes that `work` returns. If it throws or votes a failure on any rank, all ranks
  // throw a CheckpointError.
  Outcome agree(std::string_view use, const std::function<Vote()>& work) const;
  // The same for work that has no result.
  void run(std::string_view use, const std::function<void()>& work) const;
  // Runs `work` on the first rank alone, and gives all ranks its result.
  std::string from_first(std::string_view use, const std::function<std::string()>& work) const;

  void expect_same_folder(const std::string& folder) const;
  // Fails if some stored weight is `unused` on every rank. `manifest` is the file that has it.
  void expect_weights_used(const std::vector<std::string>& unused,
                           const std::string& manifest) const;
};

}  // namespace shardwright
