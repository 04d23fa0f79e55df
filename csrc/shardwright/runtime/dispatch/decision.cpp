#include "shardwright/runtime/dispatch/decision.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shardwright/core/layout/segments.h"
#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

// Everything besides the call itself that a decision depends on.
struct Circumstances {
  bool accumulates = false;
  LossParallelState loss_parallel;
};

Circumstances circumstances_of(const Invocation& call) {
  Circumstances circumstances;
  const bool has_pending = std::ranges::any_of(call.operands, [](const Operand& operand) {
    return operand.layout && !operand.layout->pending().empty();
  });
  // Recomputation also runs inside the backward pass, but with gradients enabled.
  circumstances.accumulates = has_pending && !at::GradMode::is_enabled() &&
                              torch::autograd::get_current_graph_task_id() != -1;
  if (call.info.is_class_loss) circumstances.loss_parallel = current_loss_parallel();
  return circumstances;
}

DecisionKey key_of(const Invocation& call, const Circumstances& circumstances) {
  DecisionKey key(
      call.info, call.mesh(),
      (circumstances.accumulates ? 1 : 0) + (circumstances.loss_parallel.active ? 2 : 0),
      circumstances.loss_parallel.mesh);
  for (const Operand& operand : call.operands)
    key.add_operand(*operand.tensor.unsafeGetTensorImpl(), operand.layout.get(), operand.argument);
  for (size_t index = 0; index < call.info.argument_count; ++index) {
    if (call.info.argument_is_in_key[index]) key.add_argument(call.slot(index));
  }
  return key;
}

using DecisionCache =
    std::unordered_map<DecisionKey, std::shared_ptr<const Decision>, DecisionKey::Hash>;

DecisionCache& decision_cache(bool of_replicated_calls) {
  struct Caches {
    uint64_t epoch = 0;
    std::array<DecisionCache, 2> by_kind;
  };
  thread_local Caches caches;
  Caches& own = caches;
  if (const uint64_t now = Communicator::planning_epoch(); std::exchange(own.epoch, now) != now)
    own.by_kind = {};
  return own.by_kind[of_replicated_calls ? 1 : 0];
}

Shape strides_for_format(const Shape& shape, at::MemoryFormat format) {
  if (format == at::MemoryFormat::ChannelsLast && shape.size() == 4) {
    return c10::get_channels_last_strides_2d(at::IntArrayRef(shape));
  }
  if (format == at::MemoryFormat::ChannelsLast3d && shape.size() == 5) {
    return c10::get_channels_last_strides_3d(at::IntArrayRef(shape));
  }
  return contiguous_strides(shape);
}

Shape result_strides(const Invocation& call, const Signature::Result& result, const Shape& shape) {
  if (!result.strides.empty()) return dense_strides_of(make_skeleton(shape, result.strides));
  if (call.info.name == "aten::new_empty_strided") {
    return strides_in_order_of(shape, call.slot(2).toIntVector());
  }
  if (const auto index = call.index_of("memory_format"); index && call.slot(*index).isInt()) {
    const at::MemoryFormat format = call.slot(*index).toMemoryFormat();
    if (format != at::MemoryFormat::Preserve) return strides_for_format(shape, format);
  }
  const at::Tensor* model = nullptr;
  for (const Operand& operand : call.operands) {
    if (!result.keeps_order || operand.tensor.sizes() != at::IntArrayRef(shape)) continue;
    // A broadcast operand says less about the order than a later one that is not.
    if (std::ranges::count(operand.tensor.strides(), 0) == 0)
      return dense_strides_of(operand.tensor);
    if (model == nullptr) model = &operand.tensor;
  }
  return model != nullptr ? dense_strides_of(*model) : contiguous_strides(shape);
}

// Lets PyTorch work out the geometry of a view, and refuse it just as it would in one process.
std::vector<at::Tensor> view_skeletons(const Invocation& call, at::IntArrayRef base_strides) {
  torch::jit::Stack stack(&call.slot(0), &call.slot(0) + call.info.argument_count);
  const at::Tensor& base = call.operands[0].tensor;
  stack[0] = make_skeleton(base.sizes(), base_strides, 0,
                           base.is_complex() ? at::kComplexFloat : at::kFloat);
  if (call.info.name == "aten::_reshape_alias") {
    return {stack[0].toTensor().view(stack[1].toIntVector())};
  }
  if (call.info.name == "aten::_conj" || call.info.name == "aten::_neg_view")
    return {stack[0].toTensor()};
  call.info.handle.callBoxed(stack);
  return stack[0].isTensor() ? std::vector{stack[0].toTensor()} : stack[0].toTensorVector();
}

void add_inputs(Decision& decision, const Invocation& call, const std::vector<LayoutRef>& from,
                const std::vector<LayoutRef>& to) {
  const DeviceMesh& mesh = call.mesh();
  decision.inputs.reserve(from.size());
  for (size_t index = 0; index < from.size(); ++index) {
    Decision::Input& input =
        decision.inputs.emplace_back(Decision::Input{from[index], to[index], {}, {}});
    if (input.from == input.to) continue;
    input.move = Move::between(input.from, mesh, input.to, mesh);
    if (call.operands[index].is_written || call.info.kind == OperatorInfo::Kind::kView) {
      input.move_back = Move::between(input.to, mesh, input.from, mesh);
    }
  }
}

void add_outputs(Decision& decision, const Invocation& call, const Signature& signature,
                 const Strategy& strategy) {
  std::vector<at::Tensor> views;
  if (call.info.kind == OperatorInfo::Kind::kView) {
    const at::Tensor& base = call.operands[0].tensor;
    views = view_skeletons(call, base.strides());
    if (decision.inputs[0].move) views = view_skeletons(call, dense_strides_of(base));
  }
  for (size_t index = 0; index < strategy.results.size(); ++index) {
    Decision::Output& output = decision.outputs.emplace_back();
    output.layout = strategy.results[index];
    const Shape& shape = output.layout->shape();
    output.skeleton =
        views.empty()
            ? make_skeleton(shape, output.layout->ragged()
                                       ? contiguous_strides(shape)
                                       : result_strides(call, signature.results[index], shape))
            : views.at(index);
    output.local_sizes = output.layout->local_shape(call.mesh().coordinate());
    output.local_strides = strides_in_order_of(output.local_sizes, output.skeleton.strides());
  }
}

void add_local_arguments(Decision& decision, const Invocation& call, const Signature& signature,
                         const Strategy& strategy) {
  if (call.info.name == "aten::view" || call.info.name == "aten::_unsafe_view") {
    const Shape& sizes = decision.outputs[0].local_sizes;
    decision.local_arguments.push_back({1, sizes, sizes});
  }
  if (strategy.keeps_pieces_split && signature.pieces && call.index_of("start")) {
    const Range own =
        local_range(strategy.factors.back(), signature.pieces->ranges[0], call.mesh().coordinate());
    decision.local_arguments = {{required(call.index_of("start")), {own.begin}, own.begin},
                                {required(call.index_of("end")), {own.end}, own.end}};
    return;
  }
  for (const Signature::LocalArgument& argument : signature.local_arguments) {
    Shape sizes;
    for (const Signature::LocalSize& size : argument.sizes) {
      int64_t& value = sizes.emplace_back(size.multiplier);
      for (const int factor : size.factors) {
        value *= local_extent(strategy.factors[factor], call.mesh().coordinate());
      }
    }
    if (strategy.flat) sizes = decision.outputs[0].local_sizes;
    const size_t index = required(call.index_of(argument.name));
    decision.local_arguments.push_back(
        {index, sizes, call.slot(index).isList() ? c10::IValue(sizes) : c10::IValue(sizes[0])});
  }
}

void add_split_parts(Decision& decision, const Call& call, const Signature& signature,
                     const Strategy& strategy) {
  for (const DimLayout& factor : strategy.factors) {
    for (const AxisPart& part : parts_of(factor)) decision.split_parts.push_back(part);
  }
  if (strategy.flat) decision.split_parts = strategy.flat->split_parts();
  // Kernels return early for an empty shard, without looking at the other operands.
  const bool some_rank_skips =
      strategy.flat || std::ranges::any_of(strategy.factors, has_empty_piece);
  for (size_t index = 0; index < signature.operands.size(); ++index) {
    if (!signature.operands[index].may_be_refused ||
        !(some_rank_skips || strategy.operands[index]->is_split()))
      continue;
    decision.refusal_parts = as_set(decision.split_parts);
    decision.refuses_integers = call.operands[index].kind <= NumberKind::kInteger;
  }
}

bool runs_as_it_is(const Decision& decision, const OperatorInfo& info) {
  const std::vector<Decision::LocalArgument>& sizes = decision.local_arguments;
  return info.kernel == nullptr && info.decomposition == nullptr && !decision.flat &&
         decision.refusal_parts.empty() &&
         (sizes.empty() || (sizes.size() == 1 && sizes[0].boxed.isList())) &&
         std::ranges::all_of(decision.inputs, [](const auto& input) { return !input.move; });
}

Decision make_decision(const Invocation& call, const Circumstances& circumstances) {
  std::vector<LayoutRef> layouts;
  layouts.reserve(call.operands.size());
  for (const Operand& operand : call.operands) {
    layouts.push_back(operand.layout ? operand.layout : Layout::replicated(operand.tensor.sizes()));
  }
  Decision decision;
  const Call described = call.describe();
  const std::optional<Signature> signature =
      call.info.rule != nullptr ? signature_of(*call.info.rule, described) : std::nullopt;
  if (!signature) {
    std::vector<LayoutRef> whole;
    whole.reserve(layouts.size());
    for (const LayoutRef& layout : layouts) whole.push_back(Layout::replicated(layout->shape()));
    add_inputs(decision, call, layouts, whole);
    return decision;
  }
  const Strategy strategy =
      choose_strategy({described, *signature, layouts, call.mesh().grid(),
                       circumstances.accumulates, call.mesh().communicator()->network()});
  decision.has_rule = true;
  add_inputs(decision, call, layouts, strategy.operands);
  for (size_t index = 0; index < layouts.size(); ++index) {
    decision.inputs[index].is_read = signature->operands[index].is_read;
  }
  add_outputs(decision, call, *signature, strategy);
  add_local_arguments(decision, call, *signature, strategy);
  add_split_parts(decision, described, *signature, strategy);
  decision.flat = strategy.flat;
  decision.runs_as_it_is = runs_as_it_is(decision, call.info);
  if (circumstances.loss_parallel.active) {
    decision.complaint = check_class_split(*layouts[0], call.mesh(), circumstances.loss_parallel);
  }
  return decision;
}

}  // namespace

std::shared_ptr<const Decision> known_decision(const DecisionKey& key) {
  const DecisionCache& cache = decision_cache(false);
  const auto known = cache.find(key);
  return known != cache.end() ? known->second : nullptr;
}

std::shared_ptr<const Decision> decide(const Invocation& call) {
  // Far more than one training step needs, yet only megabytes when shapes never repeat.
  constexpr size_t kMostCached = 8192;
  // A data-parallel replica needs a few decisions for each sequence length, and they are cheap.
  // Kept, they would lie scattered between freed activations, and the heap would grow with every
  // length.
  constexpr size_t kMostReplicated = 16;
  DecisionCache& cache = decision_cache(call.is_replicated());
  const Circumstances circumstances = circumstances_of(call);
  DecisionKey key = key_of(call, circumstances);
  if (const auto known = cache.find(key); known != cache.end()) return known->second;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  // Skeletons have no data, and a dispatch mode must see the same whether or not this is cached.
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  // The decision holds the operands' layouts, so their addresses in the key stay theirs.
  auto decision = std::make_shared<const Decision>(make_decision(call, circumstances));
  if (cache.size() >= (call.is_replicated() ? kMostReplicated : kMostCached)) cache.clear();
  cache.emplace(std::move(key), decision);
  return decision;
}

}  // namespace shardwright
