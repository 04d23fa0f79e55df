#include "shardwright/runtime/dispatch/invocation.h"

#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"

namespace shardwright {

Invocation::Invocation(const OperatorInfo& operator_info, torch::jit::Stack& stack)
    : info(operator_info), stack_(stack), base_(stack.size() - info.argument_count) {
  for (int argument = 0; std::cmp_less(argument, info.argument_count); ++argument) {
    const c10::IValue& value = slot(argument);
    if (holds_tensor(value)) {
      add_operand(value.toTensor(), argument);
    } else if (is_list_of_tensors(value)) {
      for (const c10::IValue& element : value.toListRef()) {
        if (holds_tensor(element)) add_operand(element.toTensor(), argument);
      }
    }
  }
  TORCH_CHECK(mesh_ != nullptr, info.name, " cannot run on the device that Shardwright reserves");
  if (has_flat_shard_) check_use_of_flat_shards();
}

void Invocation::check_use_of_flat_shards() const {
  const Operand& shard = *std::ranges::find_if(operands, [](const Operand& operand) {
    return operand.impl != nullptr && operand.impl->is_flat_shard();
  });
  // Loading, comparing and updating weights take tensors of their own shape, and activations
  // differ.
  const bool meets_activations =
      !info.writes && std::ranges::any_of(operands, [&](const Operand& operand) {
        return operand.impl == nullptr && operand.tensor.dim() > 0 &&
               operand.tensor.sizes() != shard.tensor.sizes();
      });
  TORCH_CHECK(!ShardedCompute::is_running() &&
                  (!meets_activations || info.kind == OperatorInfo::Kind::kEach),
              info.name, " got a sharded parameter of shape ", shard.tensor.sizes(),
              " outside the call of the module that gathers it. Use it within that module's "
              "forward, shard a module "
              "that encloses both, or take its full_tensor() between steps.");
}

void Invocation::add_operand(const at::Tensor& tensor, int argument) {
  Operand& operand = operands.emplace_back();
  operand.tensor = tensor;
  operand.impl = distributed_impl(tensor);
  operand.argument = argument;
  operand.is_written = info.writes && info.writes_argument[argument];
  if (tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr) watch_gradient(tensor);
  if (operand.impl == nullptr) {
    operand.local = tensor;
    return;
  }
  const DistributedImpl& impl = *operand.impl;
  if (mesh_ == nullptr) mesh_ = &impl.mesh();
  if (mesh_ != &impl.mesh() && !mesh_->grid().same_grid(impl.mesh().grid()))
    other_mesh_ = &impl.mesh();
  if (impl.is_shape_only()) shape_only_device_ = impl.device();
  has_flat_shard_ = has_flat_shard_ || impl.is_flat_shard();
  // A product can only work along its left factor, which is its last operand but one.
  const bool can_wait = info.kind == OperatorInfo::Kind::kView || info.may_defer ||
                        (info.is_product && argument == (info.argument_count > 2 ? 1 : 0));
  operand.local = can_wait ? impl.local_so_far() : impl.local();
  operand.layout = impl.layout_if_any();
  if (AliasGroup* alias_group = impl.alias_group_if_any()) {
    alias_group->before_read();
    if (operand.layout && !operand.layout->pending().empty() && !operand.is_written &&
        info.kind == OperatorInfo::Kind::kGeneral) {
      if (at::Tensor reduced = alias_group->remembered_reduction(operand.local);
          reduced.defined()) {
        operand.local = std::move(reduced);
        operand.layout = operand.layout->is_split() ? operand.layout->with_pending({}) : nullptr;
      }
    }
  }
  is_replicated_ = is_replicated_ && !operand.layout;
}

bool Invocation::is_arriving() const {
  return std::ranges::any_of(operands, [](const Operand& operand) {
    return operand.impl != nullptr && operand.impl->pending_shard() != nullptr;
  });
}

void Invocation::await_operands() const {
  for (const Operand& operand : operands) {
    if (operand.impl != nullptr) operand.impl->local();
  }
}

bool Invocation::needs_data() const {
  if (!info.reads_data || info.name != "aten::index.Tensor") return info.reads_data;
  return std::any_of(operands.begin() + 1, operands.end(), [](const Operand& index) {
    return index.tensor.scalar_type() == at::kBool || index.tensor.scalar_type() == at::kByte;
  });
}

void Invocation::expect_one_mesh() const {
  TORCH_CHECK(other_mesh_ == nullptr, info.name, " got tensors on the ", to_string(mesh_->grid()),
              " and on the ", to_string(other_mesh_->grid()),
              "; redistribute one to the other's mesh, or take its full_tensor()",
              mesh_->observers() != nullptr ? ". Each stage of a pipeline has its own mesh." : "");
}

std::optional<size_t> Invocation::index_of(std::string_view argument) const {
  return info.handle.schema().argumentIndexWithName(argument);
}

c10::IValue& Invocation::argument(std::string_view name) {
  const std::optional<size_t> index = index_of(name);
  if (!index) throw std::logic_error(info.name + " has no argument " + std::string(name));
  return slot(*index);
}

void Invocation::pass_locals() {
  if (is_shape_only()) {
    for (Operand& operand : operands) {
      if (!operand.local.unsafeGetTensorImpl()->is_wrapped_number())
        operand.local = operand.local.to(at::kMeta);
    }
    for (size_t index = 0; index < info.argument_count; ++index) {
      if (!slot(index).isDevice()) continue;
      // The result claims the device that it has on the ranks that hold it.
      const c10::Device asked = std::exchange(slot(index), c10::Device(at::kMeta)).toDevice();
      if (!asked.is_meta())
        shape_only_device_ = asked.type() == mesh().device().type() ? mesh().device() : asked;
    }
  }
  pass_as_they_are();
}

void Invocation::pass_as_they_are() {
  for (auto* operand = operands.begin(); operand != operands.end();) {
    c10::IValue& value = slot(operand->argument);
    if (value.isTensor()) {
      value.toTensor() = (operand++)->local;
      continue;
    }
    // The caller may still hold the list.
    c10::impl::GenericList list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      if (holds_tensor(list.get(index))) list.set(index, (operand++)->local);
    }
    value = list;
  }
}

void Invocation::note_writes() const {
  // Cut views of one base each send back a whole copy, so each must first take in the others'
  // writes.
  std::vector<std::pair<const DistributedImpl*, at::Tensor>> cut_views;
  for (const Operand& operand : operands) {
    if (!operand.is_written || operand.impl == nullptr) continue;
    AliasGroup* alias_group = operand.impl->alias_group_if_any();
    if (alias_group == nullptr) continue;
    if (alias_group->is_cut()) {
      cut_views.emplace_back(operand.impl, operand.impl->local().clone());
    } else {
      alias_group->after_write();
    }
  }
  for (const auto& [view, written] : cut_views) {
    view->alias_group()->before_read();
    view->local().copy_(written);
    view->alias_group()->after_write();
  }
}

c10::IValue Invocation::original_argument(int argument) const {
  if (info.handle.schema().arguments()[argument].type()->kind() != c10::TypeKind::ListType) {
    return std::ranges::find(operands, argument, &Operand::argument)->tensor;
  }
  c10::List<at::Tensor> list;
  for (const Operand& operand : operands) {
    if (operand.argument == argument) list.push_back(operand.tensor);
  }
  return list;
}

}  // namespace shardwright
