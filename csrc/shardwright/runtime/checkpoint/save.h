#pragma once

#include <ATen/core/Tensor.h>

#include <set>

#include "shardwright/core/checkpoint/folders.h"
#include "shardwright/core/checkpoint/save_plan.h"
#include "shardwright/runtime/comm/communicator.h"

// Saves a checkpoint, for the Python interface and the C++ one.

namespace shardwright {

CheckpointRanks checkpoint_ranks(std::shared_ptr<Communicator> job, std::string activity);

// As `ranks.run`, and keeps the backtraces of torch's errors out of the message.
void run_torch_work(const CheckpointRanks& ranks, std::string_view use,
                    const std::function<void()>& work);

// What one rank saves.
struct SavedState {
  struct Entry {
    std::string name;
    at::Tensor tensor;
    bool may_differ = false;
  };

  // Returns the name by which the values refer to it. A tensor that appears twice, as a tied weight
  // does, has the name of its first place. Fails if it cannot be stored.
  const std::string& add_tensor(const std::string& path, const at::Tensor& tensor, bool may_differ);

  // Both are dict values. `about` says by path what kind of object a part of the state is.
  Json state;
  Json about;
  // The states of this rank's generators, by device type.
  std::map<std::string, at::Tensor> random_state;
  std::vector<Entry> tensors;
  std::map<const c10::TensorImpl*, std::string> names;
  std::set<std::string> paths;
};

struct SaveOptions {
  // How many checkpoints of the folder's numbered series stay.
  std::optional<int64_t> keep;
  // Whether the tensors may change before `finish` has ended.
  bool copies = false;
  // Whether ragged splits are gathered, and each shard is then stored in one piece.
  bool joins_ragged = false;
};

// One save, which keeps other jobs out of its folder. Both steps throw a CheckpointError on all
// ranks, or on none.
class CheckpointSave {
 public:
  // Does all that needs the state, or the groups that training uses.
  CheckpointSave(CheckpointRanks ranks, const SavedState& state,
                 const std::filesystem::path& folder, const SaveOptions& options);

  // Writes the files and puts them in place. Another thread may do it while training goes on.
  void finish();

 private:
  Vote write_own_file();
  void commit(const std::vector<std::string>& written);

  CheckpointRanks ranks_;
  SaveOptions options_;
  std::filesystem::path folder_;
  // Only the first rank has it, and the others know its path.
  std::unique_ptr<StagingFolder> staging_;
  std::filesystem::path staging_path_;
  std::string mark_;
  Manifest manifest_;
  // By their keys in this rank's file.
  std::vector<std::pair<std::string, at::Tensor>> pieces_;
};

// Does a save's checks and writes nothing, so it finds replicas that have drifted.
void expect_equal_replicas(const CheckpointRanks& ranks, const SavedState& state);

}  // namespace shardwright
