#include "shardwright/runtime/loss/operator_call.h"

#include <ATen/ops/empty_strided.h>

#include "shardwright/runtime/dispatch/describe.h"
#include "shardwright/runtime/dispatch/invocation.h"

namespace shardwright {
namespace {

bool is_list(const c10::Argument& result) {
  return result.type()->kind() == c10::TypeKind::ListType;
}

}  // namespace

OperatorCall::OperatorCall(const OperatorInfo& info, torch::jit::Stack arguments)
    : info_(&info), arguments_(std::move(arguments)) {
  for (size_t index = 0; index < arguments_.size(); ++index) {
    const c10::IValue& value = arguments_[index];
    for (const c10::IValue& element :
         is_list_of_tensors(value) ? value.toListRef() : c10::ArrayRef(value)) {
      if (!holds_tensor(element)) continue;
      operands_.push_back(element.toTensor());
      argument_of_.push_back(index);
    }
  }
}

bool OperatorCall::is(std::initializer_list<std::string_view> names) const {
  constexpr std::string_view kNamespace = "aten::";
  std::string_view own = info_->handle.operator_name().name;
  if (!own.starts_with(kNamespace)) return false;
  own.remove_prefix(kNamespace.size());
  if (own.ends_with('_')) own.remove_suffix(1);
  return std::ranges::find(names, own) != names.end();
}

bool OperatorCall::has(std::string_view name) const {
  return info_->handle.schema().argumentIndexWithName(name).has_value();
}

const c10::IValue& OperatorCall::argument(std::string_view name) const {
  return arguments_[required(info_->handle.schema().argumentIndexWithName(name))];
}

OperatorCall OperatorCall::with(std::string_view name, c10::IValue value) const {
  torch::jit::Stack arguments = arguments_;
  arguments[required(info_->handle.schema().argumentIndexWithName(name))] = std::move(value);
  return {*info_, std::move(arguments)};
}

OperatorCall OperatorCall::on(const Tensors& operands) const {
  torch::jit::Stack arguments = arguments_;
  auto next = operands.begin();
  for (c10::IValue& value : arguments) {
    if (holds_tensor(value)) value = *next++;
    if (!is_list_of_tensors(value)) continue;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      if (holds_tensor(list.get(index))) list.set(index, *next++);
    }
    value = list;
  }
  return {*info_, std::move(arguments)};
}

OperatorCall OperatorCall::on_meta(const Tensors& operands) const {
  OperatorCall call = on(operands);
  for (c10::IValue& value : call.arguments_) {
    if (value.isDevice()) value = c10::Device(at::kMeta);
  }
  return call;
}

std::optional<Signature> OperatorCall::signature() const {
  if (info_->rule == nullptr) return std::nullopt;
  Call call;
  for (size_t index = 0; index < operands_.size(); ++index) {
    call.operands.push_back(type_of(operands_[index]));
    call.operands.back().written = info_->writes_argument[argument_of_[index]];
  }
  call.inference = [this] { return run_on_meta(*info_, arguments_); };
  describe_arguments(*info_, arguments_, call);
  return signature_of(*info_->rule, call);
}

bool OperatorCall::returns_tensors() const {
  const std::vector<c10::Argument>& results = info_->handle.schema().returns();
  return !results.empty() && std::ranges::all_of(results, takes_tensors) &&
         (results.size() == 1 || std::ranges::none_of(results, is_list));
}

Tensors OperatorCall::run() const {
  torch::jit::Stack stack = arguments_;
  info_->handle.callBoxed(stack);
  if (stack.size() == 1 && stack[0].isTensorList()) return stack[0].toTensorVector();
  Tensors results;
  for (const c10::IValue& result : stack)
    results.push_back(result.isTensor() ? result.toTensor() : at::Tensor());
  return results;
}

torch::jit::Stack OperatorCall::results_from(const Tensors& tensors) const {
  if (is_list(info_->handle.schema().returns()[0])) return {c10::List<at::Tensor>(tensors)};
  return {tensors.begin(), tensors.end()};
}

at::Tensor meta_like(const at::Tensor& tensor) {
  return at::empty_strided(tensor.sizes(), tensor.strides(),
                           at::dtype(tensor.dtype()).device(at::kMeta));
}

}  // namespace shardwright
