#pragma once

#include <array>

#include "shardwright/core/cost/kernel.h"
#include "shardwright/core/search/degrees.h"

namespace shardwright {

enum class Axis : uint8_t { kPipeline, kData, kShard, kTensor };
inline constexpr std::array<const char*, 4> kAxisNames{"pp", "dp", "fsdp", "tp"};

// Outermost first: neighbouring ranks differ along the last.
using Order = std::array<Axis, 4>;
inline constexpr Order kUsualOrder{Axis::kPipeline, Axis::kData, Axis::kShard, Axis::kTensor};

// How a job's ranks are dealt to the kinds of parallelism.
struct Arrangement {
  Degrees degrees;
  Order order = kUsualOrder;

  int size_of(Axis axis) const;
  int rank_count() const { return degrees.pp * replica_count() * degrees.tp; }
  int replica_count() const { return degrees.dp * degrees.fsdp; }
  AxisPlace place_of(Axis axis) const;
  int position_of(int rank, Axis axis) const;
  std::vector<int> ranks_along(int rank, Axis axis) const;
};

// One for each way in which the axes can meet the network's levels. The usual order is first.
std::vector<Arrangement> arrangements_of(const Degrees& degrees, const Network& network);

}  // namespace shardwright
