#pragma once

#include "shardwright/core/step/transfers.h"
#include "shardwright/runtime/pipeline/stage_graph.h"
#include "shardwright/runtime/pipeline/stage_transport.h"

namespace shardwright {

// Runs one rank's program of a pipeline schedule.
//
// After a stage has raised, its rank computes no more but still sends and receives, so that every
// program reaches its end. There all ranks raise, and can run another step.
class PipelineExecutor {
 public:
  struct Setup {
    // Has this rank and its device. Distributed tensors on the same grid arrive on it.
    const DeviceMesh* own_mesh = nullptr;
    // Those of this rank's pipeline, by their place in it.
    std::vector<int> ranks;
    std::vector<int> rank_of_stage;
    PipelineTransport transport = PipelineTransport::kEdges;
    // The ranks that end a step together: those of this pipeline, or of all that run beside it.
    std::vector<int> finishing_ranks;
  };

  struct Step {
    // The last stage returns the losses, as they count in the step, and their gradients are ones.
    std::function<StageMessage(const Action&, StageMessage)> forward;
    // Around every action, also one that is skipped after a failure.
    std::function<void(const Action&)> begin;
    std::function<void(const Action&)> end;
    // Asked last. They are summed over the finishing ranks.
    std::function<std::vector<double>()> totals;
    // The ranks that may be in a collective with this one while a stage computes. Unless they fail
    // too, a failure ends the job. Nothing if they are unknown, and then it always does.
    std::optional<std::vector<int>> lockstep_ranks;
  };

  explicit PipelineExecutor(Setup setup);

  // Returns the summed totals. Every rank passes its own of the same `order_transfers`.
  std::vector<double> run(const Schedule& schedule, const Instructions& program, const Step& step);

  // This rank's actions in the last step, in seconds from its start.
  const std::vector<TimedAction>& measured() const { return measured_; }

 private:
  class Run;

  Setup setup_;
  StageTransport transport_;
  const Group& finishing_group_;
  // By stage, its largest payload in the last step, which is the capacity in the next.
  std::vector<int64_t> capacities_;
  std::vector<TimedAction> measured_;
};

}  // namespace shardwright
