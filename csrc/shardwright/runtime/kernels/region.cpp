#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <map>

#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/head/fused_losses.h"
#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

// Below autograd, its second result has a shape that depends on the device.
at::Tensor log_sigmoid_kernel(Invocation& call, const Decision& decision) {
  return at::log_sigmoid(local_operand(call, decision, 0));
}

const std::map<std::string, RegionKernel>& region_kernels() {
  static const std::map<std::string, RegionKernel> kernels{
      {"aten::embedding", embedding_kernel},
      {"aten::scaled_dot_product_attention", attention_kernel},
      {"aten::cross_entropy_loss", class_loss_kernel},
      {"aten::nll_loss_nd", class_loss_kernel},
      {"aten::log_sigmoid", log_sigmoid_kernel},
      {"aten::log_softmax.int", log_softmax_kernel},
  };
  return kernels;
}

void run_region(Invocation& call) {
  const RegionKernel kernel = region_kernels().at(call.info.name);
  if (kernel == attention_kernel && try_attention_in_context(call)) return;
  if (kernel == attention_kernel && call.argument("dropout_p").toDouble() > 0 &&
      !can_fuse_dropout(call)) {
    call.set_results(unfused_dropout_attention(call));
    return;
  }
  if (kernel == log_softmax_kernel && run_fused(call)) return;
  const std::shared_ptr<const Decision> decision = decide(call);
  const c10::Device device = call.operands[0].tensor.device();
  LabelCounter* const counter = call.info.is_class_loss ? LabelCounter::current() : nullptr;
  const size_t counted = counter != nullptr ? counter->counts.size() : 0;
  at::Tensor result;
  if (decision->has_rule && !call.is_shape_only()) {
    const Decision::Output& output = decision->outputs[0];
    result =
        from_local(kernel(call, *decision), call.mesh(), output.layout, output.skeleton.strides(),
                   without(decision->split_parts, output.layout->used_parts()).value_or(Parts{}));
  } else {
    for (size_t index = 0; index < call.operands.size(); ++index) {
      call.operands[index].local = local_operand(call, *decision, index);
    }
    call.pass_locals();
    call.call_operator();
    const at::Tensor local = call.slot(0).toTensor();
    result = local.is_meta() && call.mesh().is_member() && call.is_shape_only()
                 ? wrap_replicated(local, call.mesh(), device)
                 : from_local(local, call.mesh(),
                              decision->has_rule ? decision->outputs[0].layout
                                                 : Layout::replicated(local.sizes()));
  }
  if (counter != nullptr && counter->counts.size() > counted) counter->last_loss = result;
  call.set_results(std::move(result));
}

}  // namespace

bool is_region_operator(const std::string& full_name) {
  return region_kernels().contains(full_name);
}

void run_region_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  Invocation call(info_of(handle), *stack);
  call.expect_one_mesh();
  run_observed(call, run_region);
}

LayoutRef gradient_layout_of(const Decision& decision, size_t index) {
  const LayoutRef& layout = decision.inputs[index].to;
  const Parts repeated = required(without(decision.split_parts, layout->split_parts()));
  return repeated.empty() ? layout : layout->with_pending({{ReduceOp::kSum, repeated}});
}

at::Tensor local_operand(const Invocation& call, const Decision& decision, size_t index) {
  return to_local(call.operands[index].tensor, call.mesh(), decision.inputs[index].to,
                  gradient_layout_of(decision, index));
}

at::Tensor whole_operand(const Invocation& call, size_t index) {
  const Operand& operand = call.operands[index];
  if (!operand.layout) return operand.local.detach();
  return read_shard(operand.tensor, call.mesh(), Layout::replicated(operand.tensor.sizes()));
}

void check_indices(const at::Tensor& whole_indices, int64_t count, std::optional<int64_t> ignored,
                   const char* what) {
  TORCH_CHECK(at::isIntegralType(whole_indices.scalar_type(), false), "expected each ", what,
              " to be an integer, but got ", whole_indices.scalar_type());
  if (whole_indices.is_meta()) return;
  const at::Tensor indices = whole_indices.to(at::kLong);
  at::Tensor is_outside = (indices < 0) | (indices >= count);
  if (ignored) is_outside &= indices != *ignored;
  // Reading the answer would make the host wait for an accelerator.
  if (!indices.is_cpu()) {
    at::_assert_async(is_outside.any().logical_not(), std::string(what) + " is out of bounds");
    return;
  }
  TORCH_CHECK_INDEX(!is_outside.any().item<bool>(), what, " ",
                    indices.masked_select(is_outside)[0].item<int64_t>(),
                    " is out of bounds: it must be at least 0 and less than ", count);
}

}  // namespace shardwright
