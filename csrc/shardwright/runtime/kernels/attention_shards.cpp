#include "shardwright/runtime/kernels/attention_shards.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "shardwright/core/rules/strategy.h"
#include "shardwright/core/rules/table.h"
#include "shardwright/runtime/dispatch/invocation.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

Strategy strategy_apart_from_tokens(const std::array<at::Tensor, 3>& operands,
                                    const DeviceMesh& mesh) {
  Call call{{{"is_causal", int64_t{1}}, {"enable_gqa", int64_t{1}}}};
  std::vector<LayoutRef> layouts;
  for (const at::Tensor& operand : operands) {
    call.operands.push_back(type_of(operand));
    layouts.push_back(with_tokens(layout_of(operand), {whole_factor(operand.size(2))}));
  }
  const Signature signature =
      required(signature_of(*rule_table().find("scaled_dot_product_attention", ""), call));
  return choose_strategy(
      {call, signature, layouts, mesh.grid(), false, mesh.communicator()->network()});
}

}  // namespace

LayoutRef with_tokens(const LayoutRef& layout, DimLayout tokens) {
  std::vector<DimLayout> dims = layout->dims();
  dims[2] = std::move(tokens);
  return Layout::make(std::move(dims), layout->pending());
}

AttentionShards::AttentionShards(const QueryKeyValue& inputs, const DeviceMesh& mesh,
                                 const Parts& token_parts)
    : mesh_(mesh) {
  const std::array operands{inputs.query, inputs.key, inputs.value};
  const Strategy strategy = strategy_apart_from_tokens(operands, mesh);
  const auto with_split_tokens = [&](const LayoutRef& layout) {
    if (token_parts.empty()) return layout;
    return with_tokens(layout, split_further({whole_factor(layout->shape()[2])}, token_parts));
  };
  const auto shard_of = [&](size_t index) {
    const LayoutRef& others = strategy.operands[index];
    const LayoutRef layout = with_split_tokens(others);
    // Ranks that share a KV head each have a share of its gradient.
    const Parts sharing =
        required(without(strategy.results[0]->split_parts(), others->split_parts()));
    return to_local(operands[index], mesh, layout,
                    layout->with_pending({{ReduceOp::kSum, sharing}}));
  };
  local_ = {shard_of(0), shard_of(1), shard_of(2)};
  result_layout_ = with_split_tokens(strategy.results[0]);
}

at::Tensor AttentionShards::distribute_result(const at::Tensor& local_result) const {
  const Shape& shape = result_layout_->shape();
  return from_local(local_result, mesh_, result_layout_,
                    Shape{shape[1] * shape[2] * shape[3], shape[3], shape[1] * shape[3], 1});
}

at::Tensor empty_attention(at::IntArrayRef sizes, at::TensorList operands) {
  at::Tensor result = at::zeros(sizes, operands[0].options());
  for (const at::Tensor& operand : operands) {
    if (operand.requires_grad()) result = result + operand.sum().to(result.scalar_type());
  }
  return result;
}

}  // namespace shardwright
