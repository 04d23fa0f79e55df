#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/kernels/row_gradient.h"

namespace shardwright {

// With split rows, each rank looks up the indices that it holds and gives zeros for the rest.
at::Tensor embedding_kernel(Invocation& call, const Decision& decision) {
  const Factor& rows = decision.inputs[0].to->dims()[0][0];
  if (!decision.split_parts.empty()) {
    check_indices(whole_operand(call, 1), rows.extent, std::nullopt, "embedding index");
  }
  const int64_t padding = call.argument("padding_idx").toInt();
  const bool scales = call.argument("scale_grad_by_freq").toBool();
  const bool keeps_rows = !scales && has_few_rows(call, decision);
  at::Tensor weight = keeps_rows ? at::Tensor() : local_operand(call, decision, 0);
  const at::Tensor indices = local_operand(call, decision, 1);
  const auto look_up = [&](const at::Tensor& own, int64_t own_padding) {
    return keeps_rows ? look_up_rows(call, decision, own, own_padding)
                      : at::embedding(weight, own, own_padding, scales && !rows.is_split());
  };
  if (!rows.is_split()) return look_up(indices, padding);

  const Range held = rows.held_at(call.mesh().coordinate());
  // A rank without rows still takes part in the backward pass.
  if (held.size() == 0) weight = weight.sum(0, true);
  const at::Tensor is_foreign = (indices < held.begin) | (indices >= held.end);
  const bool holds_padding = padding >= held.begin && padding < held.end;
  return look_up((indices - held.begin).masked_fill_(is_foreign, 0),
                 holds_padding ? padding - held.begin : -1)
      .masked_fill(is_foreign.unsqueeze(-1), 0);
}

}  // namespace shardwright
