// Tensors whose data is elsewhere, as that of a pipeline's other stages is.

#include <ATen/Functions.h>

#include <ranges>

#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

// Between steps every rank has its own copy of a plain tensor, and so needs what is written to it.
bool writes_only_to_plain_tensors(const Invocation& call) {
  return call.info.kind != OperatorInfo::Kind::kInPlaceView &&
         std::ranges::any_of(call.operands, &Operand::is_written) &&
         std::ranges::none_of(call.operands,
                              [](const Operand& operand) {
                                return operand.is_written && operand.impl != nullptr;
                              }) &&
         StepContext::current() == nullptr;
}

// In a capture, x[mask] has a shape even if x has no values, as long as the mask has.
bool index_shape_by_masks(Invocation& call) {
  const auto indices = call.operands | std::views::drop(1);
  if (call.info.name != "aten::index.Tensor" || !call.is_replicated() ||
      std::ranges::any_of(indices, [](const Operand& index) { return index.local.is_meta(); })) {
    return false;
  }
  const at::Tensor source = call.operands[0].tensor;
  call.operands[0].local =
      at::zeros({}, indices.front().local.options().dtype(at::kBool)).expand(source.sizes());
  call.pass_as_they_are();
  call.call_operator();
  const auto options = at::dtype(source.scalar_type()).device(at::kMeta);
  call.set_results(wrap_replicated(at::empty(call.slot(0).toTensor().sizes(), options), call.mesh(),
                                   source.device()));
  return true;
}

}  // namespace

void expect_data_in_stage(const DistributedImpl& tensor) {
  TORCH_CHECK(!tensor.is_shape_only() || !tensor.mesh().runs_apart(),
              "a stage reads a tensor that stayed in another stage. A loss_fn has the model's "
              "output and the batch, but no other stage's activations, and in a single micro-batch "
              "no other stage's weights. If the model itself reads it, give parallelize an example "
              "batch that takes the same path.");
}

bool run_for_observers(Invocation& call) {
  if (call.is_shape_only() && !call.info.writes && call.needs_data()) {
    for (const Operand& operand : call.operands) {
      if (operand.impl != nullptr) expect_data_in_stage(*operand.impl);
    }
  }
  const DeviceMesh* observers = call.mesh().observers();
  if (observers == nullptr)
    return call.is_shape_only() && call.needs_data() && index_shape_by_masks(call);
  if (!(call.info.writes ? writes_only_to_plain_tensors(call) : call.needs_data())) return false;
  for (Operand& operand : call.operands) {
    operand.local =
        operand.impl == nullptr
            ? operand.tensor
            : redistribute(operand.tensor, *observers, Layout::replicated(operand.tensor.sizes()));
  }
  call.pass_as_they_are();
  call.call_operator();
  return true;
}

// Single elements give the result's type, many times faster than PyTorch's meta kernels.
bool run_pointwise_on_shapes(Invocation& call) {
  const OperatorInfo& info = call.info;
  const at::Tensor like = call.operands[0].tensor;
  const auto is_alike = [&](const Operand& operand) {
    return operand.tensor.dim() == 0
               ? operand.impl == nullptr && operand.tensor.is_cpu()
               : operand.tensor.sizes() == like.sizes() && operand.tensor.is_contiguous();
  };
  if (info.writes || info.returned_argument.size() != 1 ||
      info.kind != OperatorInfo::Kind::kGeneral || !info.handle.hasTag(at::Tag::pointwise) ||
      !std::ranges::all_of(call.operands, is_alike) || info.reads_data || like.dim() == 0) {
    return false;
  }
  for (Operand& operand : call.operands) {
    if (operand.tensor.dim() > 0) operand.local = at::ones({1}, operand.tensor.scalar_type());
  }
  call.pass_as_they_are();
  call.call_operator();
  if (call.slot(0).isTensor()) {
    const auto options = call.slot(0).toTensor().options().device(at::kMeta);
    call.set_results(wrap_replicated(at::empty(like.sizes(), options), call.mesh(), like.device()));
  }
  return true;
}

// An optimizer makes such calls for every parameter, and PyTorch's meta kernels are slow.
bool skip_write(Invocation& call) {
  const OperatorInfo& info = call.info;
  if (!info.writes || info.is_random || info.has_out_argument || !info.is_builtin ||
      info.kind == OperatorInfo::Kind::kInPlaceView || info.returned_argument != std::vector{0} ||
      call.operands[0].impl == nullptr || call.operands[0].argument != 0) {
    return false;
  }
  call.set_results(at::Tensor(call.operands[0].tensor));
  return true;
}

}  // namespace shardwright
