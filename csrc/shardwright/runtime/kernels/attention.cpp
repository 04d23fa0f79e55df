#include "shardwright/runtime/context/attention.h"

#include "shardwright/runtime/kernels/attention_shards.h"
#include "shardwright/runtime/kernels/kernels.h"

namespace shardwright {

at::Tensor attention_kernel(Invocation& call, const Decision& decision) {
  if (call.argument("dropout_p").toDouble() > 0) return fused_dropout_kernel(call, decision);
  std::vector<at::Tensor> shards;
  shards.reserve(call.operands.size());
  for (size_t index = 0; index < call.operands.size(); ++index) {
    shards.push_back(call.operands[index].local = local_operand(call, decision, index));
  }
  const Shape& sizes = decision.outputs[0].local_sizes;
  if (element_count(sizes) == 0) return empty_attention(sizes, shards);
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

}  // namespace shardwright
