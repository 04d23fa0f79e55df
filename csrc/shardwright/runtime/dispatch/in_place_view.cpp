#include <ATen/Functions.h>

#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/tensor/alias_group.h"

namespace shardwright {
namespace {

// A replicated tensor follows whatever happens to an alias of its shard.
at::Tensor changed_replica(Invocation& call) {
  Operand& target = call.operands[0];
  const DistributedImpl& source = *call.operands.back().impl;
  target.local = at::alias(target.local);
  call.pass_locals();
  call.call_operator();
  at::Tensor result = wrap_replicated(target.local, call.mesh(), target.tensor.device());
  const DistributedImpl& owner = target.local.is_alias_of(source.local()) ? source : *target.impl;
  distributed_impl(result)->become_view_of(*target.impl, owner.alias_group(), 0);
  return result;
}

at::Tensor changed_by_view(Invocation& call) {
  const at::Tensor& target = call.operands[0].tensor;
  std::string name = aten_name(call.info.handle);
  name.pop_back();
  if (name == "resize" && target.sizes() == call.slot(1).toDimVector()) return target;
  const std::string overload =
      name == "transpose" ? "int" : call.info.handle.schema().overload_name();
  const auto view = c10::Dispatcher::singleton().findSchema({"aten::" + name, overload});
  TORCH_CHECK(view && is_view_operator(view->schema()), call.info.name,
              " cannot change the size or storage of a tensor that is split or pending; make a new "
              "tensor instead");
  torch::jit::Stack stack(&call.slot(0), &call.slot(0) + call.info.argument_count);
  view->callBoxed(stack);
  return stack[0].toTensor();
}

}  // namespace

void run_in_place_view(Invocation& call) {
  const at::Tensor target = call.operands[0].tensor;
  if (call.info.name == "aten::resize_as_") {
    call.set_results(target.resize_(call.operands[1].tensor.sizes()));
    return;
  }
  TORCH_CHECK(std::ranges::all_of(call.operands, &Operand::impl), call.info.name,
              " cannot make a plain and a distributed tensor share memory");
  const at::Tensor changed = call.is_replicated() ? changed_replica(call) : changed_by_view(call);
  if (!changed.is_same(target)) distributed_impl(target)->rebind(*distributed_impl(changed));
  call.set_results(target);
}

}  // namespace shardwright
