#pragma once

#include "shardwright/core/step/known_paths.h"
#include "shardwright/core/step/transfers.h"
#include "shardwright/runtime/parallel/gradient_sync.h"
#include "shardwright/runtime/pipeline/stage_links.h"
#include "shardwright/runtime/step/batch_digest.h"
#include "shardwright/runtime/step/loss_totals.h"

namespace shardwright {

// One rank's computations and transfers under a schedule, from which its program is lowered.
struct RankOrder {
  Schedule schedule;
  Instructions instructions;
};

// Runs one rank's program of a step, for any kind of parallelism. It calls back only to run the
// model's forward pass, and at the edges of a pipeline's step.
//
// A step has two agreements on the host, one in `open` and one before any gradient is delivered. A
// rank that has raised computes no more, but goes on through its program, so that no other waits
// for it. In the second agreement all ranks then raise, and can run another step.
class Executor {
 public:
  struct Setup {
    // Has this rank and its device. Distributed tensors on the same grid arrive on it.
    const DeviceMesh* own_mesh = nullptr;
    // Those of this rank's pipeline, by their place in it. Without a pipeline, only this rank.
    std::vector<int> ranks;
    std::vector<int> rank_of_stage;
    PipelineTransport transport = PipelineTransport::kEdges;
    // The ranks that open and close a step together.
    std::vector<int> step_ranks;
  };

  // What a rank brings to the first agreement.
  struct Share {
    // Zero on all ranks but the one whose seed counts.
    int64_t seed = 0;
    int64_t micro_batch_count = 0;
    // Those of ranks that have batches of their own.
    int64_t rows = 0;
    int64_t labels = 0;
    // Stands for whatever may decide this rank's path through the model. Gathers follow a program
    // only if all ranks give one, and the same. It is not negative.
    std::optional<int64_t> path_key;
    // All ranks give one, or none does. An opening keeps it if some rank's device has yet to digest
    // its values, and the second agreement then compares those.
    std::shared_ptr<const BatchDigest> batch;
    // Why this rank cannot run the step.
    std::optional<std::string> refusal;
    // Stands for how this rank is going to cut the batch and compute the loss. All must agree.
    int64_t method_key = 0;
  };
  // The shares of all ranks: the largest count, and the sums of the other numbers.
  struct Opening : Share {
    bool may_follow_program = false;
    int64_t rows_before = 0;
    Flags sync_flags;
  };

  struct MicroBatch {
    // Its positions in the whole batch. It is skipped if there are none.
    Range rows;
    // It counts for nothing, and runs only so that this replica's experts serve the others.
    bool is_filler = false;
  };
  struct Forward {
    // That of the last stage has the loss, if there is one.
    StageMessage message;
    // The step's loss is the sum of each loss times its weight, over the sum of the divisors.
    at::Tensor weight;
    // Undefined if it is the weight.
    at::Tensor divisor;
  };

  struct Step {
    std::shared_ptr<const RankOrder> order;
    std::function<Forward(const Action&, StageMessage)> forward;
    // The ranks that may be in a collective with this one while it computes. Unless they fail too,
    // a failure ends the job. Nothing if they are unknown, and then it always does.
    std::optional<std::vector<int>> lockstep_ranks;

    // Called when the executor has caught an error, which it keeps and raises later.
    std::function<void()> note_error;

    // The rest is optional. Without an opening, every micro-batch runs, and nothing is seeded.
    std::optional<Opening> opening;
    std::vector<MicroBatch> micro_batches;
    // Goes into the StepContext.
    void* owner = nullptr;
    std::shared_ptr<GradientSync> sync;
    bool replicas_run_apart = false;
    // Without it, each loss has a gradient of one.
    std::optional<LossTotals::Options> loss;
    std::vector<int> loss_ranks;

    // Returns flags for the second agreement, as many on each rank. It is given the factor for any
    // gradients that `sync` has not had yet. A rank that has stopped does not call it.
    std::function<Flags(at::Tensor factor)> closing_flags;
    size_t closing_flag_count = 0;
    std::function<void(const Flags&)> sum_tied_gradients;
    // Where `sync` sums before the factor is known, this is called with a rank's last pass before
    // that runs, and with nothing afterwards. The caller hands its own gradients to `sync` by then.
    std::function<void(std::optional<Action>)> hand_over_gradients;
  };
  struct Result {
    at::Tensor loss;
    std::map<int64_t, at::Tensor> expert_loads;
  };

  explicit Executor(Setup setup);

  // Throws on the other ranks if one has a refusal, and on all if their batches differ.
  Opening open(const Share& share, GradientSync* sync);
  Result run(const Step& step);

  // This rank's actions in the last step, in seconds from its start.
  const std::vector<TimedAction>& measured() const { return measured_; }
  // Whether the last step has ended with a failure that all ranks have raised.
  bool has_failed_together() const { return has_failed_together_; }

 private:
  class Run;

  // Each place in the pipeline has flags of its own, which lie interleaved after `shared`.
  Flags with_own_place(Flags shared, const Flags& own) const;
  Flags of_own_place(const Flags& all, size_t shared_count, size_t count) const;
  const StepProgram& program_for(const Step& step, const StepOutline& outline);

  Setup setup_;
  StageLinks links_;
  size_t place_;
  // Without and with a backward pass.
  std::array<KnownPaths, 2> known_paths_;
  std::shared_ptr<const RankOrder> last_order_;
  StepOutline last_outline_;
  StepProgram last_program_;
  std::vector<TimedAction> measured_;
  bool has_failed_together_ = false;
};

}  // namespace shardwright
