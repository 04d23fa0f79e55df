// Autocasting by CUDA's lists of operators.

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>

#include "plug_in.h"
#include "stream.h"

namespace simulator {
namespace {

enum class Cast : uint8_t { kLower, kFloat, kWidest };

template <Cast kCast>
void run_cast(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const std::span arguments = std::span(*stack).last(handle.schema().arguments().size());
  at::ScalarType type =
      kCast == Cast::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kType);
  for (const c10::IValue& argument : arguments) {
    if (kCast == Cast::kWidest && argument.isTensor())
      type = at::autocast::prioritize(type, argument.toTensor(), kType);
  }
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) argument = at::autocast::cached_cast(type, argument.toTensor(), kType);
    if (argument.isTensorList())
      argument = at::autocast::cached_cast(type, at::TensorList(argument.toTensorVector()), kType);
  }
  handle.callBoxed(stack);
}

template <Cast kCast>
void cast_operators(torch::Library& library, std::initializer_list<std::string> names) {
  for (std::string name : names) {
    // torch's lists give "name, overload".
    if (const size_t comma = name.find(", "); comma != std::string::npos)
      name.replace(comma, 2, ".");
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_cast<kCast>>());
  }
}

}  // namespace

#define SIMULATOR_NAME(...) #__VA_ARGS__,

void register_autocast() {
  constexpr auto kKey = c10::DispatchKey::AutocastPrivateUse1;
  static torch::Library others(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  static torch::Library aten(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  others.fallback(torch::CppFunction::makeFallthrough());
  cast_operators<Cast::kLower>(aten, {AT_FORALL_LOWER_PRECISION_FP(SIMULATOR_NAME)});
  cast_operators<Cast::kFloat>(
      aten, {AT_FORALL_FP32(SIMULATOR_NAME) AT_FORALL_FP32_SET_OPT_DTYPE(SIMULATOR_NAME)});
  cast_operators<Cast::kWidest>(aten, {AT_FORALL_PROMOTE(SIMULATOR_NAME)});
}

}  // namespace simulator
