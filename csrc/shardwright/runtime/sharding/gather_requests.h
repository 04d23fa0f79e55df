#pragma once

#include <vector>

#include "shardwright/runtime/comm/agreement.h"

namespace shardwright {

// Where a rank is when it has nothing to ask, and only serves the others until they get there too.
enum class Arrival : uint8_t {
  kWorking = 1,
  kAfterForward = 2,
  kInStep = 4,
  kAfterBackward = 8,
};

// Holds what ranks ask of their group, by unit. Without a program, replicas may take different
// paths through a model. So before any gather or reduction they join their requests, and all carry
// out the same ones in the same order. That costs one agreement of a few bytes.
class GatherRequests {
 public:
  enum Kind : uint8_t { kGatherNow = 1, kGatherAhead = 2, kReduce = 4 };

  GatherRequests(size_t unit_count, Arrival arrival) : bits_(unit_count + 1) {
    bits_[0] = static_cast<uint8_t>(arrival);
  }

  void add(size_t unit, Kind kind) { bits_[unit + 1] |= kind; }
  bool has(size_t unit, Kind kind) const { return (bits_[unit + 1] & kind) != 0; }
  void join_with(Communicator& job, const std::vector<int>& ranks) {
    bits_ = agree(job, ranks, {std::move(bits_)}, "the sharded parameters' next step").flags;
  }

  bool includes(Arrival arrival) const { return (bits_[0] & static_cast<uint8_t>(arrival)) != 0; }
  bool is_only(Arrival arrival) const { return bits_[0] == static_cast<uint8_t>(arrival); }

 private:
  std::vector<uint8_t> bits_;
};

}  // namespace shardwright
