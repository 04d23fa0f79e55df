#pragma once

#include <cstdint>

namespace shardwright {

// While it lives, it counts the bytes of the CPU tensors that are made, for which PyTorch keeps no
// statistics as it does for an accelerator's. There can be only one at a time.
class HostMemoryMeter {
 public:
  HostMemoryMeter();
  ~HostMemoryMeter();
  HostMemoryMeter(const HostMemoryMeter&) = delete;
  HostMemoryMeter& operator=(const HostMemoryMeter&) = delete;

  // Returns the most that have been alive since the last call.
  static int64_t take_peak();
};

}  // namespace shardwright
