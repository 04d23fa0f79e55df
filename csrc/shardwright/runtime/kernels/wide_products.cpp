#include "shardwright/runtime/kernels/wide_products.h"

#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/dispatch/invocation.h"

namespace shardwright {
namespace {

// A thinner product is bound by reading its operands, which a copy would double.
constexpr int64_t kThinnestWidened = 16;

std::atomic<bool> widens_bfloat16 = false;
std::atomic<bool> widens_half = false;
std::atomic<int> everywhere_count = 0;

// Returns the type of the factors, if they are to be widened.
std::optional<at::ScalarType> type_to_widen(std::span<const c10::IValue> arguments) {
  std::optional<at::ScalarType> type;
  int factor_count = 0;
  for (const c10::IValue& argument : arguments) {
    if (!holds_tensor(argument) || argument.toTensor().dim() < 2) continue;
    const at::Tensor& factor = argument.toTensor();
    const at::ScalarType own = factor.scalar_type();
    const bool is_slow =
        (own == at::kBFloat16 && widens_bfloat16) || (own == at::kHalf && widens_half);
    if (!is_slow || own != type.value_or(own) ||
        std::min(factor.size(-1), factor.size(-2)) < kThinnestWidened) {
      return {};
    }
    type = own;
    if (++factor_count == 2) break;
  }
  return everywhere_count > 0 || StepContext::current() != nullptr ? type : std::nullopt;
}

void run_widened(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const std::vector<c10::Argument>& declared = handle.schema().arguments();
  const std::span arguments = std::span(*stack).last(declared.size());
  const std::optional<at::ScalarType> type = keys.highestPriorityTypeId() == c10::DispatchKey::CPU
                                                 ? type_to_widen(arguments)
                                                 : std::nullopt;
  if (!type) {
    handle.redispatchBoxed(keys, stack);
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::Tensor written;
  for (size_t index = 0; index < declared.size(); ++index) {
    if (!holds_tensor(arguments[index]) || arguments[index].toTensor().scalar_type() != *type)
      continue;
    const at::Tensor narrow = arguments[index].toTensor();
    if (declared[index].alias_info() != nullptr) written = narrow;
    arguments[index] =
        declared[index].is_out() ? at::empty_like(narrow, at::kFloat) : narrow.to(at::kFloat);
  }
  handle.redispatchBoxed(keys, stack);
  const std::vector<c10::Argument>& returned = handle.schema().returns();
  const std::span results = std::span(*stack).last(returned.size());
  for (size_t index = 0; index < returned.size(); ++index) {
    const at::Tensor wide = results[index].toTensor();
    if (returned[index].name() == "logsumexp") continue;
    if (written.defined() && written.sizes() != wide.sizes()) written.resize_(wide.sizes());
    results[index] = written.defined() ? written.copy_(wide) : wide.to(*type);
  }
}

void catch_products() {
  // Kernels stay registered for the life of the process.
  static auto* const library = new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const char* name : {"mm", "mm.out", "addmm", "addmm.out", "addmm_", "bmm", "bmm.out",
                           "baddbmm", "baddbmm.out", "_scaled_dot_product_flash_attention_for_cpu",
                           "_scaled_dot_product_flash_attention_for_cpu_backward"}) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<run_widened>());
  }
}

}  // namespace

void widen_products_of(const std::vector<c10::ScalarType>& types) {
  widens_bfloat16 = std::ranges::count(types, at::kBFloat16) > 0;
  widens_half = std::ranges::count(types, at::kHalf) > 0;
  static std::once_flag once;
  if (!types.empty()) std::call_once(once, catch_products);
}

WideProductsEverywhere::WideProductsEverywhere() { ++everywhere_count; }
WideProductsEverywhere::~WideProductsEverywhere() { --everywhere_count; }

}  // namespace shardwright
