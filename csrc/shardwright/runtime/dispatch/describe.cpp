// A call as rules see it.

#include "shardwright/runtime/dispatch/describe.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/dispatch/invocation.h"

namespace shardwright {
namespace {

NumberKind kind_of(at::ScalarType type) {
  if (type == at::kBool) return NumberKind::kBoolean;
  if (at::isComplexType(type)) return NumberKind::kComplex;
  return at::isFloatingType(type) ? NumberKind::kFloating : NumberKind::kInteger;
}

c10::IValue shape_only(const c10::IValue& value) {
  if (value.isDevice()) return c10::Device(at::kMeta);
  if (holds_tensor(value)) {
    const at::Tensor& tensor = value.toTensor();
    return at::empty_strided(tensor.sizes(), tensor.strides(),
                             at::dtype(tensor.dtype()).device(at::kMeta));
  }
  if (!is_list_of_tensors(value)) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) list.set(index, shape_only(list.get(index)));
  return list;
}

}  // namespace

InferredResults run_on_meta(const OperatorInfo& info, c10::ArrayRef<c10::IValue> values) {
  torch::jit::Stack stack;
  for (const c10::IValue& value : values) stack.push_back(shape_only(value));
  try {
    info.handle.callBoxed(stack);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  std::vector<std::optional<ResultType>> results;
  for (const c10::IValue& result : stack) {
    std::optional<ResultType>& type = results.emplace_back();
    if (holds_tensor(result))
      type = {result.toTensor().sizes().vec(), result.toTensor().strides().vec()};
  }
  return results;
}

OperandType type_of(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), kind_of(tensor.scalar_type()),
          static_cast<int>(tensor.element_size())};
}

Call Invocation::describe() const {
  Call call;
  for (const Operand& operand : operands) {
    call.operands.push_back(type_of(operand.tensor));
    call.operands.back().written = operand.is_written;
  }
  const auto values = [this] { return c10::ArrayRef(stack_).slice(base_, info.argument_count); };
  call.inference = [this, values] { return run_on_meta(info, values()); };
  describe_arguments(info, values(), call);
  return call;
}

void describe_arguments(const OperatorInfo& info, c10::ArrayRef<c10::IValue> values, Call& call) {
  int next_operand = 0;
  call.arguments.reserve(info.argument_count);
  for (size_t index = 0; index < info.argument_count; ++index) {
    const c10::IValue& value = values[index];
    const std::string& name = info.handle.schema().arguments()[index].name();
    auto& described = call.arguments.emplace_back(Argument{name, {}}).value;
    if (holds_tensor(value)) {
      described = OperandList{{next_operand++}};
    } else if (is_list_of_tensors(value)) {
      OperandList list;
      for (const c10::IValue& element : value.toListRef())
        list.positions.push_back(holds_tensor(element) ? next_operand++ : -1);
      described = std::move(list);
    } else if (info.argument_takes_tensors[index]) {
      described = OperandList{};
    } else if (info.rule != nullptr && !info.argument_is_in_key[index]) {
      // A rule must not see what the cache of its decisions leaves out.
      continue;
    } else if (value.isInt() && name == "dtype") {
      described = kind_of(value.toScalarType());
      call.requested_size = static_cast<int>(c10::elementSize(value.toScalarType()));
    } else if (value.isInt() || value.isBool()) {
      described = value.isInt() ? value.toInt() : int64_t{value.toBool() ? 1 : 0};
    } else if (value.isDouble()) {
      described = value.toDouble();
    } else if (value.isIntList()) {
      described = value.toIntVector();
    } else if (value.isString()) {
      described = value.toStringRef();
    }
  }
}

}  // namespace shardwright
