#pragma once

#include "shardwright/runtime/dispatch/decision.h"

// Making distributed tensors of an operator's local results.

namespace shardwright {

// What a result is a view of. A result without an alias group is no view.
struct Viewed {
  const DistributedImpl* base = nullptr;
  const std::shared_ptr<AliasGroup>* alias_group = nullptr;
};

// With whole operands, a result is whole too and has just the geometry of its shard.
at::Tensor wrap_whole(at::Tensor local, const DeviceMesh& mesh, c10::Device device,
                      const Viewed& viewed);

at::Tensor wrap_by_rule(at::Tensor local, const OperatorInfo& info, const Decision& decision,
                        size_t position, const DeviceMesh& mesh, c10::Device device,
                        const Viewed& viewed);

}  // namespace shardwright
