// `_foreach_` operators and fused optimizers. Position i of every list belongs together, so one
// call on the shards is enough once the tensors at each position lie alike.

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

// The operands of each list position. Tensors outside lists, such as a learning rate, are apart.
struct Columns {
  std::vector<c10::SmallVector<Operand*, 6>> by_position;
  std::vector<Operand*> shared;
};

Columns sort_into_columns(Invocation& call) {
  Columns columns;
  size_t position = 0;
  int previous_argument = -1;
  for (Operand& operand : call.operands) {
    if (call.slot(operand.argument).isTensor()) {
      columns.shared.push_back(&operand);
      continue;
    }
    position = operand.argument == previous_argument ? position + 1 : 0;
    previous_argument = operand.argument;
    if (position == columns.by_position.size()) columns.by_position.emplace_back();
    columns.by_position[position].push_back(&operand);
  }
  return columns;
}

bool line_up(const Columns& columns) {
  return std::ranges::all_of(columns.by_position, [](const auto& column) {
    return std::ranges::all_of(column, [&](const Operand* operand) {
      return operand->tensor.dim() == 0 || operand->tensor.sizes() == column[0]->tensor.sizes();
    });
  });
}

// Where the tensors of one position meet. `layout` is null for replicated.
struct Target {
  const DeviceMesh* mesh = nullptr;
  LayoutRef layout;
};

Target target_of(c10::ArrayRef<Operand*> column) {
  for (const Operand* operand : column) {
    if (operand->impl == nullptr) continue;
    // Every rank has its own copy of a plain tensor, and so needs what a stage writes to it.
    const DeviceMesh* observers = operand->impl->mesh().observers();
    if (observers != nullptr && column[0]->impl == nullptr && column[0]->is_written &&
        StepContext::current() == nullptr) {
      return {observers, nullptr};
    }
    const LayoutRef& layout = operand->layout;
    if (!layout || !layout->is_split()) return {&operand->impl->mesh(), nullptr};
    return {&operand->impl->mesh(), layout->pending().empty() ? layout : layout->with_pending({})};
  }
  return {};
}

using WriteBacks = std::vector<std::pair<const Operand*, MoveRef>>;

void bring_to(const Target& target, Operand& operand, const at::Tensor& leader,
              WriteBacks& write_backs) {
  const DeviceMesh* own_mesh = operand.impl != nullptr ? &operand.impl->mesh() : target.mesh;
  const bool is_scalar = operand.tensor.dim() == 0;
  if (own_mesh == target.mesh && operand.layout == (is_scalar ? nullptr : target.layout)) return;
  const LayoutRef layout =
      target.layout && !is_scalar ? target.layout : Layout::replicated(operand.tensor.sizes());
  // Fused kernels walk all their tensors in memory order.
  const at::Tensor shard = copy_shard(operand.tensor, *target.mesh, layout);
  operand.local = with_strides(shard, strides_in_order_of(shard.sizes(), dense_strides_of(leader)));
  if (operand.is_written && target.mesh->is_member()) {
    write_backs.emplace_back(
        &operand, Move::between(layout, *target.mesh, layout_of(operand.tensor), *own_mesh));
  }
}

bool is_euclidean(const c10::IValue& order) { return order.toScalar().toDouble() == 2; }

void run_norms_one_by_one(Invocation& call) {
  c10::List<at::Tensor> norms;
  for (const Operand& operand : call.operands) {
    norms.push_back(at::linalg_vector_norm(operand.tensor, call.slot(1).toScalar(), std::nullopt,
                                           false, call.slot(2).toOptional<at::ScalarType>()));
  }
  call.set_results(std::move(norms));
}

// A copy that is written back would lose what the call writes to the same memory at another
// position. And in a capture, a position without data must not make the others shape-only.
bool needs_one_by_one(const Invocation& call) {
  return std::ranges::any_of(call.operands, [&](const Operand& operand) {
    if (operand.impl == nullptr) return false;
    const AliasGroup* alias_group = operand.impl->alias_group_if_any();
    const bool is_copied = (alias_group != nullptr && alias_group->is_cut()) ||
                           (operand.layout && !operand.layout->pending().empty());
    return (operand.is_written && is_copied) ||
           (operand.impl->is_shape_only() && operand.impl->mesh().is_member());
  });
}

bool is_elsewhere(const Target& target) {
  return target.mesh != nullptr && !target.mesh->is_member();
}

// A position that this rank holds nothing of runs on no elements, which still gives its result's
// type, and is far faster than PyTorch's meta kernels.
void empty_out(c10::ArrayRef<Operand*> column) {
  for (Operand* operand : column) {
    const bool is_number = operand->tensor.dim() == 0;
    if (is_number && !operand->local.is_meta()) continue;
    operand->local = is_number ? at::ones({}, operand->tensor.options())
                               : at::empty({0}, operand->tensor.options());
  }
}

at::Tensor result_elsewhere(const Target& target, const at::Tensor& leader, at::ScalarType type,
                            bool is_norm) {
  const auto options = at::dtype(type).device(at::kMeta);
  if (is_norm) return at::empty({}, options);
  return target.layout ? at::empty(target.layout->local_shape(target.mesh->coordinate()), options)
                       : at::empty_strided(leader.sizes(), dense_strides_of(leader), options);
}

void run_one_by_one(Invocation& call, size_t position_count) {
  c10::List<at::Tensor> results;
  for (size_t position = 0; position < position_count; ++position) {
    torch::jit::Stack stack(&call.slot(0), &call.slot(0) + call.info.argument_count);
    for (c10::IValue& argument : stack) {
      if (!argument.isList() || argument.toListRef().size() != position_count) continue;
      c10::impl::GenericList single(argument.toList().elementType());
      single.push_back(argument.toListRef()[position]);
      argument = single;
    }
    call.info.handle.callBoxed(stack);
    if (!stack.empty()) results.push_back(stack[0].toTensorList()[0]);
  }
  const size_t result_count = call.info.returned_argument.size();
  result_count == 0 ? call.set_results() : call.set_results(std::move(results));
}

// Lists that broadcast. PyTorch's own loop calls the plain operator on each position.
bool run_as_plain_operators(Invocation& call) {
  constexpr c10::DispatchKey kLoop = c10::DispatchKey::CompositeExplicitAutograd;
  if (!call.info.handle.hasKernelForDispatchKey(kLoop)) return false;
  torch::jit::Stack stack(&call.slot(0), &call.slot(0) + call.info.argument_count);
  call.info.handle.callBoxedForDispatchKey(kLoop, stack);
  stack.empty() ? call.set_results() : call.set_results(std::move(stack[0]));
  return true;
}

}  // namespace

bool run_on_each(Invocation& call) {
  const bool takes_norms = call.info.name == "aten::_foreach_norm.Scalar";
  if (takes_norms && !is_euclidean(call.slot(1))) {
    run_norms_one_by_one(call);
    return true;
  }
  const Columns columns = sort_into_columns(call);
  if (!line_up(columns)) return run_as_plain_operators(call);
  if (columns.by_position.size() > 1 && needs_one_by_one(call)) {
    run_one_by_one(call, columns.by_position.size());
    return true;
  }

  WriteBacks write_backs;
  std::vector<Target> targets;
  targets.reserve(columns.by_position.size());
  for (const auto& column : columns.by_position) {
    const Target& target = targets.emplace_back(target_of(column));
    for (Operand* operand : column) bring_to(target, *operand, column[0]->tensor, write_backs);
    if (is_elsewhere(target)) empty_out(column);
  }
  for (Operand* operand : columns.shared) {
    if (operand->impl == nullptr) continue;
    const Target own{&operand->impl->mesh(), nullptr};
    bring_to(own, *operand, operand->tensor, write_backs);
    if (!is_elsewhere(own)) continue;
    TORCH_CHECK(std::ranges::all_of(targets, is_elsewhere), call.info.name,
                " got a number that this rank does not hold; redistribute it to all ranks");
    empty_out(operand);
  }

  // An operand that had no data on this rank has some if it has been moved here.
  const bool lacks_data = std::ranges::any_of(
      call.operands, [](const Operand& operand) { return operand.local.is_meta(); });
  lacks_data&& std::ranges::none_of(targets, is_elsewhere) ? call.pass_locals()
                                                           : call.pass_as_they_are();
  call.call_operator();

  call.wrap_results([&](at::Tensor local, size_t position) {
    const Target& target = targets[position];
    const c10::Device device = call.device_of(local);
    if (target.mesh == nullptr) return local;
    if (is_elsewhere(target))
      local = result_elsewhere(target, columns.by_position[position][0]->tensor,
                               local.scalar_type(), takes_norms);
    if (!target.layout) return wrap_replicated(std::move(local), *target.mesh, device);
    if (takes_norms) {
      const LayoutRef pending = Layout::make({}, {{ReduceOp::kNorm, target.layout->split_parts()}});
      return wrap(std::move(local), pending, *target.mesh, device);
    }
    return wrap(std::move(local), target.layout, *target.mesh, device,
                dense_strides_of(columns.by_position[position][0]->tensor));
  });
  for (const auto& [operand, move_back] : write_backs) {
    write_shard(operand->tensor, operand->local, *move_back);
  }
  call.note_writes();
  return true;
}

}  // namespace shardwright
