#include "shardwright/runtime/sharding/site.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

namespace shardwright {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;
using EnterSpan = std::function<void(const std::shared_ptr<Pass>&, const Span&)>;

struct Notify final : torch::autograd::FunctionPreHook {
  explicit Notify(std::function<void()> function) : notify(std::move(function)) {}

  variable_list operator()(const variable_list& gradients) override {
    notify();
    return gradients;
  }

  std::function<void()> notify;
};

// The innermost span that made the node, if any did.
const Span* span_of(const Pass& pass, const Node& node) {
  const auto after =
      std::ranges::upper_bound(pass.spans, node.sequence_nr(), {}, &Span::first_node);
  if (after == pass.spans.begin() || node.thread_id() != pass.spans[0].thread) return nullptr;
  const Span* span = &*std::prev(after);
  while (span != nullptr && node.sequence_nr() >= span->end_node) span = span->parent;
  return span;
}

// Nearly half of all nodes. They read no weight, so nothing need be gathered for them.
bool only_reshapes(const Node& node) {
  namespace generated = torch::autograd::generated;
  const std::type_info* kind = &typeid(node);
  return kind == &typeid(generated::TBackward0) || kind == &typeid(generated::ViewBackward0) ||
         kind == &typeid(generated::UnsafeViewBackward0) ||
         kind == &typeid(generated::TransposeBackward0);
}

void hook_every_node(const std::shared_ptr<Pass>& pass, const EnterSpan& enter) {
  const int task = torch::autograd::get_current_graph_task_id();
  if (std::ranges::count(pass->hooked_tasks, task) > 0) return;
  pass->hooked_tasks.push_back(task);
  const auto shared_enter = std::make_shared<EnterSpan>(enter);
  for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    if (const Span* span = only_reshapes(*node) ? nullptr : span_of(*pass, *node)) {
      node->add_pre_hook(
          std::make_unique<Notify>([pass, span, shared_enter] { (*shared_enter)(pass, *span); }));
    }
  }
}

}  // namespace

bool hook_backward(const std::shared_ptr<Pass>& pass, const Span& span,
                   const std::vector<at::Tensor>& outputs, const EnterSpan& enter) {
  bool has_node = false;
  for (const at::Tensor& output : outputs) {
    // A view that is written in place later gets a new node, but its base's still runs.
    for (const at::TensorBase& tensor :
         {at::TensorBase(output), output.is_view() ? output._base() : at::TensorBase()}) {
      if (!tensor.defined() || !tensor.grad_fn() ||
          tensor.grad_fn()->sequence_nr() < span.first_node)
        continue;
      has_node = true;
      // These hooks run before the others, so the node's own list of those can still grow.
      tensor.grad_fn()->add_tensor_pre_hook(
          std::make_unique<Notify>([pass, &span, enter, node = tensor.grad_fn().get()] {
            hook_every_node(pass, enter);
            const Span* own = span_of(*pass, *node);
            enter(pass, own != nullptr ? *own : span);
          }));
    }
  }
  return has_node;
}

}  // namespace shardwright
