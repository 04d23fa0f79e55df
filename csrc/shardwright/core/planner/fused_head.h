#pragma once

#include "shardwright/core/estimate/trace.h"
#include "shardwright/core/planner/request.h"

namespace shardwright {

// What changes where a head's logits go to its loss a tile at a time, and are never held whole.
struct FusedHead {
  int product = 0;
  int loss = 0;
  // The share of the logits that the backward pass computes again.
  double repeated_share = 1;
  // In place of all that the trace has from the product on.
  double scratch_bytes = 0;
};

// Returns the head among these nodes that a step would fuse, for a rank with so many rows.
std::optional<FusedHead> fused_head_among(Range nodes, const Usage& usage, const Trace& trace,
                                          const JobRequest& request, const Degrees& degrees,
                                          double rows);

}  // namespace shardwright
