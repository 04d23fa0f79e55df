#pragma once

#include <array>

#include "shardwright/core/context/split.h"
#include "shardwright/core/estimate/kernel.h"
#include "shardwright/core/layout/mesh.h"
#include "shardwright/core/search/degrees.h"

namespace shardwright {

// The shard axis counts through fsdp and, within it, cp.
enum class Axis : uint8_t { kPipeline, kData, kShard, kTensor };
inline constexpr std::array<const char*, 4> kAxisNames{"pp", "dp", "fsdp", "tp"};

// Outermost first: neighbouring ranks differ along the last.
using Order = std::array<Axis, 4>;
inline constexpr Order kUsualOrder{Axis::kPipeline, Axis::kData, Axis::kShard, Axis::kTensor};

// How a job's ranks are dealt to the kinds of parallelism.
struct Arrangement {
  Degrees degrees;
  Order order = kUsualOrder;
  int head_ways = 1;

  int size_of(Axis axis) const;
  int rank_count() const { return degrees.pp * degrees.dp * degrees.shard_count() * degrees.tp; }
  ContextSplit context() const { return {degrees.cp, head_ways}; }
  AxisPlace place_of(Axis axis) const;
  // Ranks that lie `stride` apart on the shard axis, and beyond it on dp.
  AxisPlace place_in_shard_axis(int size, int stride) const;
  // On the ranks that have the most.
  double share_of_experts(int64_t count) const;
  int position_of(int rank, Axis axis) const;
  std::vector<int> ranks_along(int rank, Axis axis) const;
  // Returns the mesh of the ranks at one place in the pipeline.
  Mesh mesh_at(int place) const;
};

// One for each way in which the axes can meet the network's levels. The usual order is first.
std::vector<Arrangement> arrangements_of(const Degrees& degrees, const Network& network);

}  // namespace shardwright
