#pragma once

#include "shardwright/runtime/tensor/impl.h"

// What one stage hands to another for one micro-batch, and its form on the wire.

namespace shardwright {

struct StageMessage {
  // Plain, distributed or undefined.
  std::vector<at::Tensor> tensors;
  // Which of them the receiver sends gradients back for. They arrive outside any graph.
  std::vector<bool> wants_gradient;
  // Any bytes, for the receiver's forward pass.
  std::string note;
  // A stage has raised, so there is nothing to compute.
  bool has_failed = false;
};

struct PackedStageMessage {
  // All but the tensors' elements. It travels on the host, so reading it never stalls a device.
  std::string header;
  // The shards, back to back, and then any padding.
  at::Tensor payload;
  int64_t payload_bytes = 0;
};

// Packs a message, after its pending reductions. The payload has at least `capacity` bytes.
PackedStageMessage pack_stage_message(const StageMessage& message, c10::Device device,
                                      int64_t capacity);

// Unpacks a message. A distributed tensor arrives on the ranks that are `rank_offset` beyond those
// that it was on. That is on `own_mesh` itself, if the grid is the same.
StageMessage unpack_stage_message(const std::string& header, const at::Tensor& payload,
                                  const DeviceMesh& own_mesh, int rank_offset);

// Returns the payload size of this message's gradients, if they lie as its tensors do.
int64_t gradient_bytes_of(const StageMessage& message);

}  // namespace shardwright
