#pragma once

#include "shardwright/core/schedule/simulate.h"
#include "shardwright/core/search/graph.h"

// What each operator of a captured graph costs one rank, in both passes.

namespace shardwright {

// What one rank sustains. Choices depend on the ratios more than on the values.
struct DeviceSpeed {
  double flops_per_second = 0;
  double bytes_per_second = 0;
  double seconds_per_operator = 0;
  // To a neighbouring rank.
  double sent_bytes_per_second = 0;
};

constexpr DeviceSpeed kProcessorCore{6e10, 8e9, 8e-6, 2e9};
constexpr DeviceSpeed kAccelerator{2e14, 1.5e12, 8e-6, 2.5e10};

struct Workload {
  DeviceSpeed device;
  Mesh mesh;
  // By parameter, on `mesh`.
  std::vector<LayoutRef> parameter_layouts;
  // A micro-batch's rows over those of the captured batch.
  double batch_share = 1;
};

struct GraphEstimate {
  // Seconds and bytes, by node. A value that several nodes keep counts for the first.
  std::vector<StageCost> nodes;
  // A rank's share of each value.
  std::vector<double> value_bytes;
};

// Layouts follow from the parameters' by the rules that dispatch uses.
GraphEstimate estimate_graph(const Graph& graph, const Workload& workload);

}  // namespace shardwright
