#include <torch/library.h>

#include <set>

#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/dispatch/gradient_layouts.h"
#include "shardwright/runtime/dispatch/unboxed.h"
#include "shardwright/runtime/dispatch/view_replay.h"
#include "shardwright/runtime/head/deferred_scores.h"
#include "shardwright/runtime/head/fused_losses.h"
#include "shardwright/runtime/kernels/kernels.h"

namespace shardwright {
namespace {

using c10::DispatchKey;

void run_autograd(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  handle.redispatchBoxed(with_usual_autograd(keys), stack);
}

void run_autograd_with_replay(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                              torch::jit::Stack* stack) {
  const ViewReplay replay;
  run_autograd(handle, keys, stack);
}

void run_split(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
               torch::jit::Stack* stack) {
  const at::Tensor operand =
      torch::jit::peek(*stack, 0, handle.schema().arguments().size()).toTensor();
  run_autograd_with_replay(handle, keys, stack);
  keep_layouts_of_pieces(operand, stack->back().toTensorVector());
}

void run_fused_or_autograd(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  const OperatorInfo& info = info_of(handle);
  if (DeferredScores::of(torch::jit::peek(*stack, 0, info.argument_count).toTensor()) != nullptr) {
    Invocation call(info, *stack);
    if (run_fused(call)) return;
  }
  run_autograd(handle, keys, stack);
}

// PyTorch's generic kernels for these read only metadata, or call views that have rules.
bool keeps_generic_kernel(const c10::OperatorHandle& handle) {
  static const std::set<std::string> names{"is_same_size",
                                           "is_pinned",
                                           "dense_dim",
                                           "sparse_dim",
                                           "_fw_primal",
                                           "_make_dual",
                                           "unsafe_split",
                                           "unsafe_split_with_sizes",
                                           "_has_same_storage_numel",
                                           "detach_",
                                           "rot90"};
  return names.contains(aten_name(handle)) ||
         (handle.hasTag(at::Tag::view_copy) && aten_name(handle).ends_with("_copy") &&
          !handle.schema().is_mutable());
}

// A fallback does not catch operators that have a kernel for all backends.
bool escapes_fallback(const c10::OperatorHandle& handle) {
  return handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
         (handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
          handle.hasKernelForDispatchKey(DispatchKey::CPU) &&
          handle.hasKernelForDispatchKey(DispatchKey::Autograd));
}

// Kernels stay registered for the life of the process.
torch::Library& library(const char* name_space, DispatchKey key) {
  static auto* const libraries = new std::list<torch::Library>();
  return libraries->emplace_back(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

template <c10::BoxedKernel::BoxedKernelFunction* Kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<Kernel>();
}

template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* Kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<Kernel>();
}

void register_kernels() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  library("_", kDistributedKey).fallback(boxed<dispatch>());
  if (!dispatcher.hasBackendFallbackForDispatchKey(kDistributedAutogradKey)) {
    library("_", kDistributedAutogradKey).fallback(boxed<run_autograd>());
  }
  torch::Library& below_autograd = library("aten", kDistributedKey);
  torch::Library& at_autograd = library("aten", kDistributedAutogradKey);
  const std::set<std::string> unboxed = register_unboxed_kernels(below_autograd, at_autograd);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto handle = dispatcher.findSchema(name);
    if (!handle || aten_name(*handle).empty() || keeps_generic_kernel(*handle)) continue;
    const std::string full_name = c10::toString(name);
    if (unboxed.contains(full_name)) continue;
    if (is_region_operator(full_name)) {
      // inference_mode skips the autograd key.
      at_autograd.impl(full_name.c_str(), boxed<run_region_operator>());
      below_autograd.impl(full_name.c_str(), boxed<run_region_operator>());
      continue;
    }
    if (is_rewritten_operator(full_name)) {
      at_autograd.impl(full_name.c_str(), boxed<run_rewritten_operator>());
      below_autograd.impl(full_name.c_str(), boxed<run_rewritten_operator>());
      continue;
    }
    if (escapes_fallback(*handle) &&
        std::ranges::any_of(handle->schema().arguments(), takes_tensors)) {
      below_autograd.impl(full_name.c_str(), boxed<dispatch>());
    }
    if (full_name == "aten::gather" || full_name == "aten::logsumexp")
      at_autograd.impl(full_name.c_str(), boxed<run_fused_or_autograd>());
    if (full_name == "aten::split.Tensor" || full_name == "aten::split_with_sizes") {
      at_autograd.impl(full_name.c_str(), boxed<run_split>());
      continue;
    }
    if (is_view_operator(handle->schema()) && full_name != "aten::detach" &&
        !handle->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
      at_autograd.impl(full_name.c_str(), boxed<run_autograd_with_replay>());
    }
  }
}

}  // namespace

void install_dispatch() {
  static std::once_flag once;
  std::call_once(once, register_kernels);
}

void catch_operator(const c10::OperatorHandle& handle) {
  install_dispatch();
  if (!escapes_fallback(handle) || handle.hasKernelForDispatchKey(kDistributedKey)) return;
  const std::string name = c10::toString(handle.operator_name());
  library(name.substr(0, name.find("::")).c_str(), kDistributedKey)
      .impl(name.c_str(), boxed<dispatch>());
}

}  // namespace shardwright
