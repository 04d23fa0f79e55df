#pragma once

#include "shardwright/core/planner/arrangement.h"
#include "shardwright/core/search/strategies.h"

namespace shardwright {

// Where the splitting of operators over tp comes from.
enum class Splitter : uint8_t {
  kMegatron,
  kAnnotations,
  kPropagation,
  kDynamic,
  kRecursive,
};

// A job, and all that the user has fixed about it. Whatever is empty or zero is open.
struct JobRequest {
  Cluster cluster;
  // In a step, over all replicas.
  int64_t row_count = 1;
  // The graph's value for the input whose tokens cp splits, or -1.
  int main_value = -1;
  double memory_limit = std::numeric_limits<double>::infinity();

  // The candidates, all for the same number of ranks.
  std::vector<Degrees> degrees;
  std::optional<Order> order;
  Splitter splitter = Splitter::kDynamic;
  std::optional<bool> sequence_parallel;
  // Under cp: "ring", "ulysses" or "hybrid", and how many ranks deal out the heads.
  std::string context_method;
  int head_ways = 0;
  // Whether cp is there only to make micro-batches of less than a row, which dp cannot.
  bool is_context_open = false;
  int zero_stage = 0;
  int64_t micro_batch = 0;
  // If so, an open micro-batch is a replica's whole share, or few enough rows to fill a pipeline.
  bool takes_usual_micro_batch = false;
  // If so, it is the whole share even in a pipeline, because a smaller one would change the result.
  bool keeps_share_whole = false;
  // For a loss that joins rows, what is kept for each row between a step's two passes.
  std::optional<double> loss_row_bytes;

  // Names, of which the first is kept unless another is faster; or else the user's own.
  std::vector<std::string> schedules;
  std::optional<Schedule> own_schedule;
  int stages_per_rank = 0;
  bool takes_usual_stage_count = false;
  // The module that begins each stage but the first, and the stage modules of a stored plan.
  std::optional<std::vector<std::string>> cuts;
  std::set<std::string> stage_modules;
  // The first block after an encoder of images. Each rank then gets a part of both towers, so that
  // their work stays equal whatever a micro-batch's share of images is.
  std::optional<std::string> encoder_end;

  // The modules that are recomputed whatever the memory, and whether further blocks may be.
  std::set<std::string> recomputed;
  std::optional<bool> is_selective;
  bool may_recompute = true;

  // Whether parameters go through flat buffers even without an fsdp degree.
  bool is_always_sharded = false;
  // Bytes in an element of the optimizer's weights, and of a sum of gradients. Zero for the size
  // that the model computes with.
  int stored_size = 0;
  int summed_size = 0;
  // The mean of the former for frozen weights, which may be stored in fewer bits.
  double frozen_stored_size = 0;
  bool offloads_parameters = false;
  bool offloads_activations = false;
  int64_t loss_chunk = 0;

  // The weights of frozen models that are split like this one, for each element of its own.
  double frozen_bytes_per_element = 0;
  // Their forward passes in a step, in those of this model.
  double frozen_pass_count = 0;
  // What a rank needs between steps to generate, besides the weights.
  double generation_bytes = 0;
  // If so, an open ZeRO stage is one that keeps the weights gathered.
  bool keeps_weights_gathered = false;

  bool is_sharded(const Degrees& chosen) const { return chosen.fsdp > 1 || is_always_sharded; }
  // Whether a step first runs all forward passes without a graph, to get the loss's gradient.
  bool takes_first_pass(int64_t micro_batch_count) const {
    return loss_row_bytes && micro_batch_count > 1;
  }
  double loss_bytes(int64_t micro_batch_count) const {
    return micro_batch_count > 1 ? loss_row_bytes.value_or(0) * static_cast<double>(row_count) : 0;
  }
};

// With this many micro-batches for each rank, 1F1B's bubble is under a fifth of a step.
inline int64_t usual_micro_batch(int64_t rows, int pipeline_ranks) {
  constexpr int64_t kMicroBatchesPerRank = 4;
  return pipeline_ranks == 1 ? rows
                             : std::max<int64_t>(1, rows / (kMicroBatchesPerRank * pipeline_ranks));
}

}  // namespace shardwright
