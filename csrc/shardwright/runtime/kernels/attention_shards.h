#pragma once

#include "shardwright/runtime/kernels/fused_attention.h"
#include "shardwright/runtime/tensor/impl.h"

namespace shardwright {

// Attention's operands on this rank, for a kernel that dispatch does not call itself. Rows and
// heads are split as the rule for causal attention has them, and tokens over `token_parts`.
class AttentionShards {
 public:
  AttentionShards(const QueryKeyValue& inputs, const DeviceMesh& mesh, const Parts& token_parts);

  // Plain, and part of the autograd graph.
  const QueryKeyValue& local() const { return local_; }
  const LayoutRef& result_layout() const { return result_layout_; }
  // From this rank's result, with tokens before heads in memory.
  at::Tensor distribute_result(const at::Tensor& local_result) const;

 private:
  const DeviceMesh& mesh_;
  QueryKeyValue local_;
  LayoutRef result_layout_;
};

LayoutRef with_tokens(const LayoutRef& layout, DimLayout tokens);

// A result without elements. A rank without heads must still reach the collectives of the backward
// pass, so it depends on the operands.
at::Tensor empty_attention(at::IntArrayRef sizes, at::TensorList operands);

}  // namespace shardwright
