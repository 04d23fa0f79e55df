#include "shardwright/runtime/context/attention.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <cmath>

#include "shardwright/runtime/kernels/kernels.h"

namespace shardwright {

at::Tensor attention_kernel(Invocation& call, const Decision& decision) {
  for (size_t index = 0; index < call.operands.size(); ++index) {
    call.operands[index].local = local_operand(call, decision, index);
  }
  const Shape& sizes = decision.outputs[0].local_sizes;
  if (element_count(sizes) == 0) {
    // A rank without heads must still reach the collectives of the backward pass.
    at::Tensor result = at::zeros(sizes, call.operands[0].local.options());
    for (const Operand& operand : call.operands) {
      if (operand.local.requires_grad()) result = result + operand.local.sum();
    }
    return result;
  }
  call.pass_locals();
  call.call_operator();
  return call.slot(0).toTensor();
}

bool try_attention_in_context(Invocation& call) {
  if (call.mesh().context().size == 1 || call.operands.size() != 3) return false;
  const QueryKeyValue inputs{call.operands[0].tensor, call.operands[1].tensor,
                             call.operands[2].tensor};
  const bool is_causal = call.argument("is_causal").toBool();
  if (!is_in_context(inputs) || (is_causal && inputs.query.size(2) != inputs.key.size(2)) ||
      (inputs.query.size(1) != inputs.key.size(1) && !call.argument("enable_gqa").toBool()))
    return false;
  AttentionMask mask(is_causal);
  call.set_results(attend_in_context(inputs, mask, call.argument("dropout_p").toDouble(),
                                     call.argument("scale").toOptional<double>()));
  return true;
}

at::Tensor attention_with_dropout(Invocation& call) {
  const at::Tensor& query = call.operands[0].tensor;
  std::optional<at::Tensor> mask = call.argument("attn_mask").toOptional<at::Tensor>();
  if (mask && mask->scalar_type() == at::kBool) {
    mask = at::zeros_like(*mask, query.scalar_type()).masked_fill_(mask->logical_not(), -INFINITY);
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(
      query, call.operands[1].tensor, call.operands[2].tensor, mask,
      call.argument("dropout_p").toDouble(), call.argument("is_causal").toBool(), std::nullopt,
      call.argument("scale").toOptional<double>(), call.argument("enable_gqa").toBool()));
}

}  // namespace shardwright
