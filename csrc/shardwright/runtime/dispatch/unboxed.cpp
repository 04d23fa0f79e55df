#include "shardwright/runtime/dispatch/unboxed.h"

#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/silu_backward_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>
#include <torch/library.h>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/dispatch/gradient_layouts.h"
#include "shardwright/runtime/dispatch/results.h"
#include "shardwright/runtime/dispatch/view_replay.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"
#include "shardwright/runtime/tensor/overlap.h"

namespace shardwright {
namespace {

// What a call's tensors have in common.
struct Survey {
  template <typename Other>
  void add(const Other& /*argument*/) {}

  void add(const at::Tensor& tensor) {
    is_simple = is_simple && tensor.defined();
    if (tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr) watch_gradient(tensor);
    const DistributedImpl* impl = distributed_impl(tensor);
    if (impl == nullptr) return;
    if (first == nullptr) first = impl;
    const AliasGroup* alias_group = impl->alias_group_if_any();
    is_simple = is_simple && &impl->mesh() == &first->mesh() &&
                impl->pending_shard_if_any() == nullptr && !impl->local().is_meta() &&
                !impl->is_flat_shard() && (alias_group == nullptr || !alias_group->is_cut());
    const Layout* layout = impl->layout_if_any().get();
    if (layout == nullptr) return;
    is_replicated = false;
    is_simple = is_simple && layout->pending().empty() && !is_expert_of_others(*impl);
  }

  const DistributedImpl* first = nullptr;
  bool is_simple = true;
  bool is_replicated = true;
};

template <typename Argument>
void add_to_operands(DecisionKey& key, const Argument& argument, int64_t index) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    const DistributedImpl* impl = distributed_impl(argument);
    key.add_operand(*argument.unsafeGetTensorImpl(),
                    impl != nullptr ? impl->layout_if_any().get() : nullptr, index);
  }
}

template <typename Argument>
void add_to_arguments(DecisionKey& key, const Argument& argument) {
  if constexpr (std::is_same_v<Argument, c10::SymIntArrayRef>) {
    key.add_integers(C10_AS_INTARRAYREF_SLOW(argument));
  } else if constexpr (std::is_same_v<Argument, at::OptionalIntArrayRef>) {
    argument ? key.add_integers(*argument) : key.add_argument({});
  } else if constexpr (!std::is_same_v<Argument, at::Tensor>) {
    key.add_argument(argument);
  }
}

template <typename Argument>
decltype(auto) local_argument(const Argument& argument, const Decision* decision) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return local_part_of(argument);
  } else if constexpr (std::is_same_v<Argument, c10::SymIntArrayRef>) {
    return decision != nullptr && !decision->local_arguments.empty()
               ? c10::fromIntArrayRefSlow(decision->local_arguments[0].sizes)
               : c10::SymIntArrayRef(argument);
  } else {
    return argument;
  }
}

template <typename Operator, typename Schema = typename Operator::schema>
struct Unboxed;

template <typename Operator, typename... Arguments>
struct Unboxed<Operator, at::Tensor(Arguments...)> {
  static const c10::OperatorHandle& handle() {
    static const c10::OperatorHandle own =
        c10::Dispatcher::singleton().findSchemaOrThrow(Operator::name, Operator::overload_name);
    return own;
  }

  static at::Tensor run(Arguments... arguments) {
    if (at::Tensor result = run_if_simple(arguments...); result.defined()) return result;
    torch::jit::Stack stack =
        c10::impl::boxArgs<Arguments...>(std::forward<Arguments>(arguments)...);
    dispatch(handle(), &stack);
    return std::move(stack[0]).toTensor();
  }

  static at::Tensor run_if_simple(const std::remove_cvref_t<Arguments>&... arguments) {
    const OperatorInfo& info = info_of(handle());
    if (Capture::current() != nullptr || is_checking() ||
        (info.is_product && PendingReduceScatter::open() != nullptr)) {
      return {};
    }
    Survey survey;
    (survey.add(arguments), ...);
    const bool is_view = info.kind == OperatorInfo::Kind::kView;
    if (!survey.is_simple || survey.first == nullptr) return {};
    const DeviceMesh& mesh = survey.first->mesh();
    std::shared_ptr<const Decision> decision;
    if (!survey.is_replicated) {
      DecisionKey key(info, mesh);
      int64_t index = 0;
      (add_to_operands(key, arguments, index++), ...);
      index = 0;
      ((info.argument_is_in_key[index++] ? add_to_arguments(key, arguments) : void()), ...);
      decision = known_decision(key);
      if (!decision || !decision->runs_as_it_is) return {};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::Tensor local = Operator::call(local_argument(arguments, decision.get())...);
    const c10::Device device = local.device();
    const Viewed viewed{survey.first, is_view ? &survey.first->alias_group() : nullptr};
    return decision ? wrap_by_rule(std::move(local), info, *decision, 0, mesh, device, viewed)
                    : wrap_whole(std::move(local), mesh, device, viewed);
  }

  static at::Tensor run_autograd(c10::DispatchKeySet keys, Arguments... arguments) {
    const ViewReplay replay;
    const at::Tensor& operand = std::get<0>(std::tie(arguments...));
    at::Tensor result =
        Operator::redispatch(with_usual_autograd(keys), std::forward<Arguments>(arguments)...);
    if constexpr (std::is_same_v<Operator, at::_ops::slice_Tensor>)
      keep_layouts_of_pieces(operand, result);
    return result;
  }

  static std::string register_in(torch::Library& below_autograd, torch::Library& at_autograd) {
    std::string name = c10::toString(handle().operator_name());
    below_autograd.impl(name.c_str(), TORCH_FN(run));
    if (is_view_operator(handle().schema())) at_autograd.impl(name.c_str(), TORCH_FN(run_autograd));
    return name;
  }
};

template <typename... Operators>
std::set<std::string> register_each(torch::Library& below_autograd, torch::Library& at_autograd) {
  return {Unboxed<Operators>::register_in(below_autograd, at_autograd)...};
}

}  // namespace

// Each must be free of writes and of random numbers, and take at most one list of sizes.
std::set<std::string> register_unboxed_kernels(torch::Library& below_autograd,
                                               torch::Library& at_autograd) {
  namespace ops = at::_ops;
  return register_each<ops::mm, ops::add_Tensor, ops::sub_Tensor, ops::mul_Tensor, ops::mul_Scalar,
                       ops::div_Tensor, ops::div_Scalar, ops::neg, ops::pow_Tensor_Scalar,
                       ops::rsqrt, ops::silu, ops::silu_backward, ops::sum_dim_IntList,
                       ops::mean_dim, ops::view, ops::_unsafe_view, ops::expand, ops::t,
                       ops::transpose_int, ops::unsqueeze, ops::slice_Tensor>(below_autograd,
                                                                              at_autograd);
}

}  // namespace shardwright
