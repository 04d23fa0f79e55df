#pragma once

#include "shardwright/runtime/dispatch/decision.h"

namespace shardwright {

// Null where the operator itself is right on shards.
LocalKernel find_local_kernel(const std::string& name, const std::string& overload);

// Null for most operators. Takes "aten::name.overload".
Decomposition find_decomposition(const std::string& full_name);

// Rewritten operators are caught before autograd sees them, and made of other distributed
// operators.
bool is_rewritten_operator(const std::string& full_name);
void run_rewritten_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack);

// Region operators are caught whole, before autograd sees them or they decompose. Their kernels
// take shards with `local_operand`, use ordinary differentiable operators on them, and return a
// shard.
using RegionKernel = at::Tensor (*)(Invocation&, const Decision&);

bool is_region_operator(const std::string& full_name);
void run_region_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack);

// An operand's shard as the decision wants it. Its gradient is pending wherever ranks hold the same
// shard but do different work with it.
at::Tensor local_operand(const Invocation& call, const Decision& decision, size_t index);
LayoutRef gradient_layout_of(const Decision& decision, size_t index);

// An operand in full, without a gradient.
at::Tensor whole_operand(const Invocation& call, size_t index);

// Fails on every rank if an index other than `ignored` is outside [0, count).
void check_indices(const at::Tensor& whole_indices, int64_t count, std::optional<int64_t> ignored,
                   const char* what);

at::Tensor embedding_kernel(Invocation& call, const Decision& decision);
at::Tensor attention_kernel(Invocation& call, const Decision& decision);
at::Tensor class_loss_kernel(Invocation& call, const Decision& decision);
at::Tensor log_softmax_kernel(Invocation& call, const Decision& decision);

// Returns false unless the sequence is split over cp, and there is no mask but a causal one.
bool try_attention_in_context(Invocation& call);
// Attention with dropout: by the device's fused kernel, or as products and a softmax of distributed
// tensors.
bool can_fuse_dropout(Invocation& call);
at::Tensor fused_dropout_kernel(Invocation& call, const Decision& decision);
at::Tensor unfused_dropout_attention(Invocation& call);

}  // namespace shardwright
