#pragma once

#include "shardwright/core/cost/network.h"
#include "shardwright/core/layout/layout.h"

namespace shardwright {

enum class StepKind : uint8_t {
  kSlice,        // keep part of the own shard
  kMakePending,  // turn what a rank holds into its share of a reduction
  kAllReduce,
  kReduceScatter,
  kAllGather,
  // The last three are one mechanism, named by its traffic: each rank receives the boxes it lacks.
  kAllToAll,  // from every other member
  kPermute,   // from one rank at most, and sends to one at most
  kExchange,
};

// One collective, or one local change, on the way between two layouts. It borrows its meshes.
struct Step {
  StepKind kind = StepKind::kSlice;
  LayoutRef from;
  LayoutRef to;
  const Mesh* from_mesh = nullptr;
  const Mesh* to_mesh = nullptr;
  // The ranks that talk to each other. Under kMakePending, the replicas of which one keeps the
  // value.
  Parts parts;
  ReduceOp reduce = ReduceOp::kSum;
  // Replicas of the source that take turns in sending. Otherwise each rank asks its own replica.
  Parts senders;
  Cost cost;

  bool communicates() const { return kind != StepKind::kSlice && kind != StepKind::kMakePending; }
  bool reduces() const { return kind == StepKind::kAllReduce || kind == StepKind::kReduceScatter; }
  bool changes_mesh() const { return from_mesh != to_mesh; }
};

}  // namespace shardwright
