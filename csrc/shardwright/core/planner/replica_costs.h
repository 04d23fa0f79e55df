#pragma once

#include "shardwright/core/pipeline/cuts.h"
#include "shardwright/core/planner/profile.h"
#include "shardwright/core/planner/program_counts.h"

namespace shardwright {

// Where a rank's time goes.
struct Seconds {
  double computation = 0;
  double recomputation = 0;
  // The forward passes without a graph that a loss which joins rows needs, and its exchange.
  double first_pass = 0;
  // The forward passes of a reference or of reward models.
  double frozen_models = 0;
  // Communication that the computation waits for.
  double tensor_parallel = 0;
  double context_parallel = 0;
  double expert_parallel = 0;
  double data_parallel = 0;
  double bubble = 0;
  double optimizer = 0;

  double total() const;
  void add(const Seconds& other, double times = 1);
};

// What a rank holds at its peak.
struct Memory {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;
  // Temporaries, and the buffers of collectives.
  double scratch = 0;
  // The runtime's own, and what the allocator wastes.
  double reserved = 0;
  double frozen_models = 0;
  // As far as it needs more than a step's activations and scratch, whose memory it reuses.
  double generation = 0;

  double tensors() const {
    return weights + gradients + optimizer + activations + scratch + frozen_models + generation;
  }
  double total() const { return tensors() + reserved; }
  void add(const Memory& other);
};

// Prices what data parallel, sharding, offload and the optimizer add to a segment's own work. How
// often each collective runs is read off lowered programs.
class ReplicaCosts {
 public:
  ReplicaCosts(const JobRequest& request, const Arrangement& arrangement, int zero_stage,
               int64_t micro_batch_count, int stage_count);

  struct Priced {
    Segment::Way way;
    // For one micro-batch.
    Seconds seconds;
    // The segment's passes without its collectives of parameters, and what the usual gathers and
    // reductions add.
    StageCost work;
    StageCost traffic{0, 0, 0};
  };
  // `usual` is the most common kind of segment.
  Priced price(const SegmentWork& work, const Profile::Kind& kind,
               const Profile::Kind& usual) const;

  // Returns what a unit's gathers and reductions add to the passes that they run `beside`.
  StageCost traffic_of(const Weights& given, const UnitCounts& counts,
                       const StageCost& beside) const;

  Memory state_of(const Weights& given) const;
  // Of those that it is the first to read.
  Memory state_of(const Profile::Kind& kind) const;
  // The gradients of `state_of` exist only from the backward pass on.
  bool has_late_gradients() const;

  // Once in a step, for weights whose two passes take `cost` in a micro-batch.
  Seconds once_for(const Weights& given, const StageCost& cost) const;
  Seconds once_for(const Profile::Kind& kind, const StageCost& cost) const;
  // For weights that two stages share.
  double exchange_seconds(const Weights& weights) const;
  double transfer_seconds(double bytes) const;
  double agreement_seconds() const;
  // Returns the time in which the replicas give each other what the loss reads.
  double loss_exchange_seconds(double bytes) const;

  double seconds_of(const Effort& effort) const;

 private:
  // How the ranks that have the same weights share them.
  struct Sharing {
    double shards = 1;
    int copies = 1;
    Cost gather;
    Cost sum;
  };

  // `ways` of the ranks have different weights.
  Sharing sharing_among(int ways) const;
  const Sharing& sharing_of(const Weights& weights) const {
    return weights.expert_count > 0 ? of_experts_ : of_others_;
  }
  // What ep leaves a rank of them.
  Weights held(Weights weights) const;
  double summed_bytes(const Weights& weights) const;
  double trained_bytes(const Weights& weights) const;
  double stored_bytes(const Weights& weights) const;
  // Otherwise weights that stay gathered hold the rank's own shard.
  bool is_shard_apart() const { return request_.stored_size > 0 || request_.offloads_parameters; }
  double buffer_bytes(const Weights& own, const Weights& usual) const;
  double exposed(double network_seconds, double beside) const;
  double gather_seconds(const Weights& weights, double beside) const;
  double scatter_seconds(const Weights& weights, double beside) const;
  double offload_seconds(double bytes) const;

  const JobRequest& request_;
  const Device& device_;
  const Software& software_;
  Arrangement arrangement_;
  Degrees degrees_;
  int zero_stage_;
  const UsualCounts& counts_;
  bool accumulates_;
  bool has_several_stages_;
  bool is_sharded_;
  double seconds_per_operator_;
  Sharing of_others_;
  Sharing of_experts_;
  Cost tensor_sum_;
  Cost send_;
};

}  // namespace shardwright
