#pragma once

#include <map>

#include "shardwright/core/schedule/schedule.h"
#include "shardwright/runtime/pipeline/stage_message.h"

namespace shardwright {

// In a rehearsal, what the stages of other ranks would send. Each of them runs once, on this rank,
// and its result then stands for that of every micro-batch. A tensor stands for its own gradient.
class AbsentStages {
 public:
  using RunStage = std::function<StageMessage(int stage, StageMessage input)>;

  explicit AbsentStages(const DeviceMesh& own_mesh) : mesh_(own_mesh) {}

  // Keeps the first result of a stage's forward pass.
  void note_result(int stage, const StageMessage& result);
  // Runs the stages from the last one whose result is known, up to `stage`.
  void run_up_to(int stage, const RunStage& run);
  // Returns what an action of an absent stage would send. Its payload is in host memory.
  const PackedStageMessage& result_of(const Action& action) const;

 private:
  const DeviceMesh& mesh_;
  // By the stage that has made the result.
  std::map<int, PackedStageMessage> results_;
  std::map<int, PackedStageMessage> gradients_;
};

}  // namespace shardwright
