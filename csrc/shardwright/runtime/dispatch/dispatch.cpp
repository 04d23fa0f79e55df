#include "shardwright/runtime/dispatch/dispatch.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/dispatch/decision.h"
#include "shardwright/runtime/dispatch/gradient_layouts.h"
#include "shardwright/runtime/dispatch/lineage.h"
#include "shardwright/runtime/dispatch/overlapped_products.h"
#include "shardwright/runtime/dispatch/results.h"
#include "shardwright/runtime/dispatch/shards.h"
#include "shardwright/runtime/head/deferred_scores.h"
#include "shardwright/runtime/kernels/row_gradient.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

using Kind = OperatorInfo::Kind;

// An `out=` argument may be resized, which must not reach the other tensors that hold its shard.
void unshare_out_arguments(Invocation& call) {
  for (Operand& operand : call.operands) {
    if (operand.is_written && operand.impl != nullptr) operand.local = at::alias(operand.local);
  }
}

bool adopt_if_resized(const Invocation& call, const Operand& operand) {
  if (operand.local.sizes() == operand.tensor.sizes()) return false;
  if (operand.impl == nullptr) {
    if (!operand.local.is_same(operand.tensor))
      operand.tensor.resize_(operand.local.sizes()).copy_(operand.local);
    return true;
  }
  const at::Tensor resized = wrap_replicated(operand.local, call.mesh(), operand.tensor.device());
  operand.impl->rebind(*distributed_impl(resized));
  return true;
}

void wrap_whole_results(Invocation& call, const std::shared_ptr<AliasGroup>* viewed) {
  call.wrap_results([&](at::Tensor local, size_t /*position*/) {
    const c10::Device device = call.device_of(local);
    return wrap_whole(std::move(local), call.mesh(), device, {call.operands[0].impl, viewed});
  });
}

const std::shared_ptr<AliasGroup>* viewed_alias_group(const Invocation& call) {
  const DistributedImpl* base = call.operands[0].impl;
  return call.info.kind == Kind::kView && base != nullptr ? &base->alias_group() : nullptr;
}

void run_replicated(Invocation& call) {
  if (call.info.is_product) call.await_operands();
  if (call.is_shape_only() && run_pointwise_on_shapes(call)) return;
  if (call.info.has_out_argument) unshare_out_arguments(call);
  call.pass_locals();
  call.call_operator();
  wrap_whole_results(call, viewed_alias_group(call));
  if (!call.info.writes) return;
  for (const Operand& operand : call.operands) {
    if (operand.is_written) adopt_if_resized(call, operand);
  }
  call.note_writes();
}

void warn_of_gathering(const Invocation& call) {
  const bool gathers_much = std::ranges::any_of(call.operands, [](const Operand& operand) {
    return operand.layout && operand.layout->is_split() && operand.tensor.numel() > 1;
  });
  if (!gathers_much) return;
  if (call.info.has_warned.exchange(true) && !c10::WarningUtils::get_warnAlways()) return;
  TORCH_WARN(
      "Shardwright has no rule for this call of ", call.info.name,
      ", so every rank gathers the inputs and runs it whole. The result is right, but slow.");
}

void move_operands(Invocation& call, const Decision& decision) {
  for (size_t index = 0; index < call.operands.size(); ++index) {
    const Decision::Input& input = decision.inputs[index];
    if (!input.move) continue;
    Operand& operand = call.operands[index];
    if (operand.impl != nullptr && input.is_read) operand.impl->local();
    if (!input.is_read) {
      operand.local = at::empty(input.move->local_shape(), operand.local.options());
      continue;
    }
    if (input.move->reduction_steps() > 0 && !operand.is_written)
      reduce_gradient_with(operand.tensor, *input.to);
    operand.local = input.move->reduction_steps() > 0 ? read_shard(operand.tensor, *input.move)
                                                      : input.move->run(operand.local);
    // Some kernels take for granted that what is dense in one process has no gaps.
    if (!input.move_back && !call.info.takes_any_strides &&
        !operand.local.is_non_overlapping_and_dense() &&
        operand.tensor.is_non_overlapping_and_dense()) {
      operand.local = operand.local.clone();
    }
    if (!input.move_back) continue;
    const Shape strides =
        strides_in_order_of(operand.local.sizes(), dense_strides_of(operand.tensor));
    operand.local = at::empty_strided(operand.local.sizes(), strides, operand.local.options())
                        .copy_(operand.local);
  }
}

// as_strided may reach any part of the storage, but only this tensor's part has been gathered.
void check_reach(const Invocation& call) {
  const DistributedImpl& base = *call.operands[0].impl;
  TORCH_CHECK(call.info.name != "aten::as_strided" || base.alias_group()->is_covered_by(base),
              "as_strided of a partial view of a distributed tensor is not supported; take it of "
              "the base, or of a clone");
}

void wrap_results_by_rule(Invocation& call, const Decision& decision,
                          const std::shared_ptr<AliasGroup>* viewed) {
  call.wrap_results([&](at::Tensor local, size_t position) {
    const c10::Device device = call.device_of(local);
    return wrap_by_rule(std::move(local), call.info, decision, position, call.mesh(), device,
                        {call.operands[0].impl, viewed});
  });
}

void check_use_of_experts(const Invocation& call) {
  for (const Operand& operand : call.operands) {
    TORCH_CHECK(!operand.layout || !is_expert_of_others(*operand.impl), call.info.name,
                " reads the weights of experts outside their layer. Under ep that "
                "needs the replicas to run as one program: pass mixes_samples=True.");
  }
}

void run_by_decision(Invocation& call) {
  check_use_of_experts(call);
  TORCH_CHECK(call.info.kind != Kind::kCollective || call.is_replicated(), call.info.name,
              " got a tensor that is split or pending; pass its to_local(), or use redistribute");
  const std::shared_ptr<const Decision> decision = decide(call);
  if (call.info.is_product && run_overlapped(call, *decision)) {
    wrap_results_by_rule(call, *decision, nullptr);
    return;
  }
  if (!decision->has_rule) warn_of_gathering(call);
  if (call.info.has_out_argument) unshare_out_arguments(call);
  move_operands(call, *decision);

  const std::shared_ptr<AliasGroup>* viewed = viewed_alias_group(call);
  std::shared_ptr<AliasGroup> cut;
  if (const Decision::Input& input = decision->inputs[0]; viewed != nullptr && input.move) {
    check_reach(call);
    const Operand& base = call.operands[0];
    cut = std::make_shared<AliasGroup>(
        AliasGroup::Cut{base.impl->local(), *viewed, base.local, input.move, input.move_back});
    viewed = &cut;
  }

  if (decision->flat && viewed == nullptr) flatten_operands(call, *decision);
  call.pass_locals();
  for (const auto& argument : decision->local_arguments) call.slot(argument.index) = argument.boxed;
  run_on_shards(call, *decision);

  if (decision->has_rule) {
    wrap_results_by_rule(call, *decision, viewed);
  } else {
    wrap_whole_results(call, viewed);
  }
  if (!call.info.writes) return;
  for (size_t index = 0; index < call.operands.size(); ++index) {
    const Operand& operand = call.operands[index];
    if (!operand.is_written || (!decision->has_rule && adopt_if_resized(call, operand))) continue;
    if (const MoveRef& move_back = decision->inputs[index].move_back) {
      write_shard(operand.tensor, operand.local, *move_back);
    }
  }
  call.note_writes();
}

void run(Invocation& call) {
  if (call.info.may_defer && (run_deferred(call) || add_to_earlier_gradient(call))) return;
  if (call.info.may_defer || call.info.kernel != nullptr) call.await_operands();
  if (call.info.kind == Kind::kEach && run_on_each(call)) return;
  if (!call.has_one_mesh()) {
    run_on_one_mesh(call);
    return;
  }
  if ((call.info.reads_data || call.info.writes) && run_for_observers(call)) return;
  if (!call.mesh().is_member() && skip_write(call)) return;
  if (call.info.kind == Kind::kInPlaceView) {
    run_in_place_view(call);
  } else if (call.is_replicated() && !call.info.is_random) {
    run_replicated(call);
  } else if (call.info.decomposition == nullptr || !call.info.decomposition(call)) {
    run_by_decision(call);
  }
}

}  // namespace

void run_observed(Invocation& call, void (*run)(Invocation&)) {
  if (Capture* capture = Capture::current()) [[unlikely]] {
    capture->record(call, run);
  } else if (is_checking()) [[unlikely]] {
    run_checked(call, run);
  } else {
    const PurposeScope purpose({call.info.name});
    run(call);
  }
}

void dispatch(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Invocation call(info_of(handle), *stack);
  run_observed(call, run);
}

}  // namespace shardwright
