#pragma once

#include "shardwright/core/step/program.h"
#include "shardwright/runtime/pipeline/absent_stages.h"
#include "shardwright/runtime/pipeline/stage_transport.h"

namespace shardwright {

// Hands each action's result to the stage that needs it, on this rank or on another.
class StageLinks {
 public:
  // `ranks` are those of the pipeline, by their place in it.
  StageLinks(const DeviceMesh& own_mesh, std::vector<int> ranks,
             const std::vector<int>& rank_of_stage, PipelineTransport transport);

  // `schedule` must live until `finish_step`.
  void begin_step(const Schedule& schedule);
  // Notes a send or a receive. Those that stand together in a program start together, in `start`.
  void queue(const Instruction& transfer);
  void start();
  // In a rehearsal, it first runs the stages of other ranks whose results a forward pass needs.
  void prepare_input(const Action& action, const AbsentStages::RunStage& run);
  // Waits for the message that an action takes. It is empty if the action takes none.
  StageMessage take_input(const Action& action);
  void pass_on(const Action& action, StageMessage result);
  // Waits until all that has been sent has left.
  void finish_step();

 private:
  int id_of(const Action& action) const { return static_cast<int>(schedule_->index_of(action)); }
  int64_t capacity_for(const Action& action);
  void note_payload(const Action& action, const StageMessage& message, int64_t bytes);

  const DeviceMesh& mesh_;
  std::vector<int> ranks_;
  // A pipeline of one rank needs none.
  std::unique_ptr<StageTransport> transport_;
  // Only a rehearsal has them.
  std::unique_ptr<AbsentStages> absent_;
  // By stage, its largest payload in the last step, which is the capacity in this one.
  std::vector<int64_t> capacities_;

  const Schedule* schedule_ = nullptr;
  std::vector<int64_t> largest_payloads_;
  // By the stage that gets the gradients, and the micro-batch.
  std::map<std::pair<int, int>, int64_t> gradient_bytes_;
  std::vector<StageTransport::Posting> queued_;
  // Results, by their action: for another rank, and for another stage of this one.
  std::map<int, PackedStageMessage> packed_;
  std::map<int, StageMessage> handed_over_;
};

}  // namespace shardwright
