#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/layout/layout.h"

namespace shardwright {

// Element i of a tensor, counted row-major, gets number `start + i` of the key's sequence.
struct CounterStream {
  uint64_t key = 0;
  int64_t start = 0;
};

// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
uint64_t scramble(uint64_t bits);

// This rank's shard of uniform doubles in (0, 1). The bits are the same on every device.
at::Tensor counter_uniform(CounterStream stream, const Layout& layout, const Coordinate& coordinate,
                           c10::Device device);

// The same from tensor operators, which is how devices other than the CPU get them.
at::Tensor counter_uniform_portable(CounterStream stream, const Layout& layout,
                                    const Coordinate& coordinate, c10::Device device);

}  // namespace shardwright
