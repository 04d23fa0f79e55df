#include "shardwright/runtime/sharding/site.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shardwright/runtime/tensor/gradient_hooks.h"

namespace shardwright {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

struct Notify final : WatchingHook {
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

// False if that was known.
bool note_task(Pass& pass, int task) {
  if (std::ranges::count(pass.hooked_tasks, task) > 0) return false;
  pass.hooked_tasks.push_back(task);
  return true;
}

}  // namespace

void LivingPasses::add(const std::shared_ptr<Pass>& pass) {
  const std::scoped_lock lock(mutex_);
  by_start_[{pass->spans[0].thread, pass->spans[0].first_node}] = pass;
  // Not every time, since a program that keeps its losses keeps all its passes.
  if (by_start_.size() <= 2 * size_after_sweep_) return;
  std::erase_if(by_start_, [](const auto& other) { return other.second.expired(); });
  size_after_sweep_ = by_start_.size();
}

std::shared_ptr<Pass> LivingPasses::pass_before(const Node& node) const {
  const auto after = by_start_.upper_bound({node.thread_id(), node.sequence_nr()});
  return after != by_start_.begin() ? std::prev(after)->second.lock() : nullptr;
}

void LivingPasses::hook_every_node(Pass& reached, const EnterSpan& enter) {
  const std::scoped_lock lock(mutex_);
  const int task = torch::autograd::get_current_graph_task_id();
  if (!note_task(reached, task)) return;
  const auto shared_enter = std::make_shared<EnterSpan>(enter);
  for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    const std::shared_ptr<Pass> pass = only_reshapes(*node) ? nullptr : pass_before(*node);
    if (const Span* span = pass ? span_of(*pass, *node) : nullptr) {
      note_task(*pass, task);
      node->add_pre_hook(
          std::make_unique<Notify>([pass, span, shared_enter] { (*shared_enter)(pass, *span); }));
    }
  }
}

bool LivingPasses::hook_backward(const std::shared_ptr<Pass>& pass, const Span& span,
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
      tensor.grad_fn()->add_tensor_pre_hook(std::make_unique<Notify>(
          [self = shared_from_this(), pass, &span, enter, node = tensor.grad_fn().get()] {
            self->hook_every_node(*pass, enter);
            const Span* own = span_of(*pass, *node);
            enter(pass, own != nullptr ? *own : span);
          }));
    }
  }
  if (has_node) add(pass);
  return has_node;
}

}  // namespace shardwright
