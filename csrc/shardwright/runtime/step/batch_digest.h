#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "shardwright/core/error.h"
#include "shardwright/core/voting/vote.h"
#include "shardwright/runtime/comm/device_mesh.h"

namespace shardwright {

// Every rank of a step throws it at the same point, and the job can go on.
class BatchesDiffer : public Error {
 public:
  BatchesDiffer() : Error("the ranks have passed different batches") {}
};

// Stands for a rank's batch in an agreement, so that ranks notice if their batches differ.
//
// Plain tensors must be equal on all ranks, and a distributed tensor's shards on all ranks that
// hold the same one. Tensors on an accelerator are digested there, and two numbers come to the host
// in the background.
class BatchDigest {
 public:
  // `job` has the ranks that compare. `outline` describes all of the batch but its tensors.
  BatchDigest(const DeviceMesh& job, std::string_view outline,
              const std::vector<at::Tensor>& tensors);

  // Whether the tensors' values can be compared without waiting for a device.
  bool is_ready() const { return !arrival_ || arrival_->query(); }
  void wait() const;

  // Appends to the vote's sums and to what it compares. Values may need a wait.
  void add_to(Vote& vote, bool with_values) const;
  // Reads the last entries of such votes' outcome. `with_values` says that every rank gave those.
  static bool differs_in(const Outcome& outcome, bool with_values);

  // Compares in an agreement of its own.
  bool differs_between_ranks(std::string_view use) const;

 private:
  const DeviceMesh& job_;
  uint64_t outline_;
  // The digest of the plain tensors, and a term that sums to zero over the ranks if shards agree.
  std::array<uint64_t, 2> on_host_{};
  // What the device adds to those, in pinned memory.
  at::Tensor from_device_;
  std::optional<c10::Event> arrival_;
};

}  // namespace shardwright
