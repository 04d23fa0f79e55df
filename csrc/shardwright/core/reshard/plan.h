#pragma once

#include <string>
#include <vector>

#include "shardwright/core/layout/layout.h"

namespace shardwright {

enum class StepKind : uint8_t {
  kSlice,          // keep part of the own shard
  kMakePending,    // turn replicas into shares of a reduction
  kAllReduce,      //
  kReduceScatter,  //
  kAllGather,      //
  kExchange,       // every rank receives the boxes that it lacks
  kChangeMesh,     // an exchange among the ranks of both meshes
};

struct Step {
  StepKind kind = StepKind::kSlice;
  LayoutRef from;
  LayoutRef to;
  // The ranks that talk to each other, or that take shares.
  Parts parts;
  ReduceOp reduce = ReduceOp::kSum;

  bool communicates() const { return kind != StepKind::kSlice && kind != StepKind::kMakePending; }
};

using ReshardPlan = std::vector<Step>;

// The plan depends on global facts alone, so every rank makes the same one.
ReshardPlan plan_reshard(const LayoutRef& from, const LayoutRef& to, const Mesh& mesh);
ReshardPlan plan_reshard(const LayoutRef& from, const Mesh& from_mesh, const LayoutRef& to,
                         const Mesh& to_mesh);

// The ranks from which `receiver` gets its boxes in an exchange step. Between them they hold each
// element once, and the receiver is among them if it holds any.
std::vector<int> suppliers_of(int receiver, const Step& step, const Mesh& from_mesh,
                              const Mesh& to_mesh);

// The network, as the cost of a message.
struct Link {
  double latency_seconds = 1e-5;
  double bytes_per_second = 1e10;
};

// Zero exactly when the plan needs no communication.
double estimate_seconds(const ReshardPlan& plan, int element_size, const Link& link = {});

const char* to_string(StepKind kind);

}  // namespace shardwright
