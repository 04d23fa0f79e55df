#pragma once

#include "shardwright/core/cost/network.h"

// All that the cost model knows about a cluster. docs/clusters.md explains each figure.

namespace shardwright {

// What one rank sustains while all ranks are busy.
struct Device {
  double memory_bytes = 0;
  // Of a large matrix product, on elements of four bytes and of two.
  double fp32_flops_per_second = 0;
  double bf16_flops_per_second = 0;
  // How many times faster than the latter it is in FP8.
  double fp8_speedup = 1;
  // A product also has to stream its operands, which is why thin ones are slow.
  double product_bytes_per_second = 0;
  // The cores work on this many elements of a result at once, so the last wave is half idle.
  double wave_elements = 0;
  // Fused attention's rate over that of a product, and the keys that it takes at a time.
  double attention_efficiency = 1;
  double attention_block = 128;
  double memory_bytes_per_second = 0;
  double cache_bytes = 0;
  double cache_bytes_per_second = 1;
  double seconds_per_kernel = 0;
  // Between the device and its host. Zero if the device is the host.
  double offload_bytes_per_second = 0;

  // An accelerator computes while the host prepares the next operators.
  bool is_accelerator() const { return offload_bytes_per_second > 0; }
};

// The framework and its kernels.
struct Software {
  // The host's time for an operator in either pass, and what a distributed operand adds to that.
  double seconds_per_operator = 0;
  double seconds_per_dispatch = 0;
  // For a collective that the computation waits for, besides the network's time.
  double seconds_per_collective = 0;
  // For each parameter in a step, each visit to a sharded module, and each action of a pipeline.
  double seconds_per_parameter = 0;
  double seconds_per_gather = 0;
  double seconds_per_action = 0;
  // How often an update reads or writes memory of the size of the weights. Fused AdamW takes 7.
  double optimizer_passes = 7;
  // The share of a background collective's time in which the device can compute.
  double overlap = 0;
  // What the process holds besides tensors, and what the allocator takes for each byte of them.
  double reserved_bytes = 0;
  double allocator_factor = 1;

  // Once in a step, whatever the model.
  double seconds_per_step = 0;

  // Whether a run of element-wise operators is one kernel that keeps only its inputs, as it is
  // once compiled.
  bool fuses_operators = false;

  // The rest describe other frameworks, so that the model can be checked against their runs.
  // Whether a product keeps its input as it was split, and gathers it again in the backward pass.
  bool regathers_inputs = false;
  // How many bytes its blocks keep for each one that PyTorch's autograd does.
  double kept_factor = 1;
  // Whether recomputation goes on after the last tensor that the backward pass needs.
  bool replays_whole_blocks = false;
  // Whether replicas' gradients are summed beside the backward pass under any layout.
  bool overlaps_all_sums = false;
  // Whether each tensor-parallel rank sends only its share of what goes to the next stage.
  bool splits_transfers = false;
  // Whether a weight gradient's product adds to the sum of the earlier micro-batches' itself.
  bool accumulates_in_products = false;
  // Whether a row's tokens lie all the time as a ring's attention wants them.
  bool keeps_ring_order = false;
  // Whether a class loss gets its logits whole.
  bool holds_logits = false;
  // Whether a tensor is cast to FP8 once for all its products, and a weight once in a step.
  bool shares_casts = false;
  // Whether all gathers and reduce-scatters of sequence parallel run beside their products.
  bool overlaps_tensor_traffic = false;
  // Whether tokens travel to their experts beside the work of another micro-batch.
  bool overlaps_expert_traffic = false;
  // How many bytes its tokens' exchanges carry for each of ours.
  double expert_traffic_factor = 1;
};

struct Cluster {
  Device device;
  Network network;
  Software software;
};

}  // namespace shardwright
