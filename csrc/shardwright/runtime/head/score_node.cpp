#include "shardwright/runtime/head/score_node.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>
#include <set>

#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"

namespace shardwright {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Node;
using torch::autograd::variable_list;

struct DeferredLogSoftmax : torch::autograd::Function<DeferredLogSoftmax> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*scores*/,
                            const std::function<at::Tensor()>& make, const Group* group) {
    at::Tensor result = make();
    context->save_for_backward({result});
    context->set_materialize_grads(false);
    // Groups are never freed.
    context->saved_data["group"] = std::bit_cast<int64_t>(group);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& outer) {
    if (!outer[0].defined()) return {{}, {}, {}};
    const at::Tensor result = context->get_saved_variables()[0];
    const DeviceMesh& mesh = distributed_impl(result)->mesh();
    const LayoutRef layout = layout_of(result);
    const auto* group = std::bit_cast<const Group*>(context->saved_data["group"].toInt());
    const at::Tensor gradient = log_softmax_gradient(to_local(outer[0], mesh, layout),
                                                     to_local(result, mesh, layout), -1, *group);
    return {from_local(gradient, mesh, layout), {}, {}};
  }
};

// Whether it is PyTorch's own node of an operator that defers its result.
bool only_passes_scores_on(const Node& node) {
  static const std::set<std::string> kinds{
      "Alias",  "Clone",     "Div",    "Expand",         "Mul",       "Permute", "ReshapeAlias",
      "Select", "Slice",     "Split",  "SplitWithSizes", "Squeeze",   "T",       "Tanh",
      "ToCopy", "Transpose", "Unbind", "UnsafeView",     "Unsqueeze", "View"};
  if (dynamic_cast<const torch::autograd::CppNode<DeferredLogSoftmax>*>(&node) != nullptr)
    return true;
  const std::string name = node.name();
  const size_t end = name.rfind("Backward");
  return std::isdigit(name.back()) != 0 && kinds.contains(name.substr(0, end));
}

bool is_gradient_seen(Node& node) {
  const auto is_users = [](const auto& hook) {
    return dynamic_cast<const WatchingHook*>(hook.get()) == nullptr;
  };
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  const bool is_returned =
      wanted != nullptr && wanted->contains(&node) && wanted->at(&node).captures_ != nullptr;
  return is_returned || !node.post_hooks().empty() || !node.retains_grad_hooks().empty() ||
         std::ranges::any_of(node.pre_hooks(), is_users) ||
         std::ranges::any_of(node.tensor_pre_hooks(), is_users);
}

bool leads_unseen_to(Node* node, const Node* head) {
  for (; node != nullptr && !is_gradient_seen(*node); node = node->next_edge(0).function.get()) {
    if (node == head) return true;
    if (!only_passes_scores_on(*node)) break;
  }
  return false;
}

ScoreGradient compact_gradient(const RowFormula& formula, const at::Tensor& outer) {
  const auto by_head_rows = [&](const at::Tensor& values) {
    return outer.new_zeros({formula.head_row_count})
        .index_add_(0, formula.rows, values)
        .unsqueeze(1);
  };
  const ClassWeights& weights = formula.weights;
  const bool picks = weights.index.defined();
  const at::Tensor none = formula.rows.slice(0, 0, 0);
  ScoreGradient gradient{.transform = formula.transform,
                         .entry_rows = picks ? formula.rows : none,
                         .entry_classes = picks ? weights.index : none,
                         .entries = picks ? -outer * weights.at_index : outer.slice(0, 0, 0)};
  if (weights.dense.defined()) gradient.for_all = by_head_rows(-outer * weights.dense);
  if (!formula.softmax_weight.defined()) return gradient;
  const at::Tensor own_peak = formula.head_peak.flatten().index_select(0, formula.rows);
  const at::Tensor share = (own_peak - formula.normalizer.peak - formula.normalizer.log_mass).exp();
  gradient.peak = formula.head_peak;
  gradient.for_mass = by_head_rows(outer * formula.softmax_weight * share);
  return gradient;
}

at::Tensor whole_gradient(const RowFormula& formula, const at::Tensor& outer,
                          const at::Tensor& scores) {
  const DeviceMesh& mesh = distributed_impl(scores)->mesh();
  const LayoutRef layout = layout_of(scores);
  const at::Tensor shard = to_local(scores, mesh, layout).movedim(formula.dim, -1);
  const at::Tensor rows = shard.reshape({-1, shard.size(-1)}).to(outer.scalar_type());
  const auto column = [](const at::Tensor& values) { return values.unsqueeze(1); };
  at::Tensor result = at::zeros_like(rows);
  if (formula.softmax_weight.defined() && !formula.are_normalized) {
    const bool is_whole = !is_split(layout->dims()[formula.dim]);
    if (!is_whole) refuse_second_derivative();
    const Normalizer& normalizer = formula.normalizer;
    result = column(formula.softmax_weight) *
             (is_whole ? rows.log_softmax(1)
                       : rows - column(normalizer.peak) - column(normalizer.log_mass))
                 .exp();
  }
  const ClassWeights& weights = formula.weights;
  if (weights.dense.defined()) result = result - column(weights.dense);
  if (weights.index.defined())
    result = result.scatter_add(1, column(weights.index), -column(weights.at_index));
  result = (result * column(outer)).to(scores.scalar_type());
  return from_local(result.view(shard.sizes()).movedim(-1, formula.dim), mesh, layout);
}

struct RowValues : torch::autograd::Function<RowValues> {
  struct Saved : torch::CustomClassHolder {
    RowFormula formula;
    // The node of the scores, which this one keeps alive.
    Node* next = nullptr;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& scores,
                            const std::function<at::Tensor()>& values, const RowFormula& formula) {
    auto saved = c10::make_intrusive<Saved>();
    saved->formula = formula;
    saved->next = scores.grad_fn().get();
    context->saved_data["formula"] = at::IValue::make_capsule(std::move(saved));
    context->save_for_backward({scores});
    return values();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = context->saved_data["formula"].toCapsule();
    const auto& saved = static_cast<const Saved&>(*capsule);
    const RowFormula& formula = saved.formula;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor outer =
        gradients[0].flatten().to(at::toOpMathType(gradients[0].scalar_type()));
    if (at::GradMode::is_enabled() || !leads_unseen_to(saved.next, formula.gradients->node)) {
      const at::Tensor scores = context->get_saved_variables()[0];
      TORCH_CHECK(!DeferredScores::is_written(scores),
                  "logits have been written to after their loss, and a hook or a second derivative "
                  "needs their gradient. Write to a clone");
      return {whole_gradient(formula, outer, scores), {}, {}};
    }
    formula.gradients->post(compact_gradient(formula, outer));
    return {{}, {}, {}};
  }
};

}  // namespace

at::Tensor with_score_gradient(const at::Tensor& values, const at::Tensor& scores,
                               const RowFormula& formula) {
  return RowValues::apply(scores, std::function<at::Tensor()>([&] { return values.clone(); }),
                          formula);
}

at::Tensor with_log_softmax_gradient(const at::Tensor& scores,
                                     const std::function<at::Tensor()>& make, const Group& group) {
  return DeferredLogSoftmax::apply(scores, make, &group);
}

}  // namespace shardwright
