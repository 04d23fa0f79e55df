#include "shardwright/runtime/tensor/gradient_hooks.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

using torch::autograd::FunctionPreHook;
using torch::autograd::variable_list;

class LayoutHook final : public FunctionPreHook {
 public:
  // `leaf` owns the hook. It is null for a plain tensor.
  LayoutHook(const DistributedImpl* leaf, size_t output) : leaf_(leaf), output_(output) {}

  size_t output() const { return output_; }

  variable_list operator()(const variable_list& gradients) override {
    variable_list result = gradients;
    if (result[output_].defined()) result[output_] = laid_out(result[output_]);
    return result;
  }

 private:
  at::Tensor laid_out(const at::Tensor& gradient) const {
    const DistributedImpl* impl = distributed_impl(gradient);
    if (leaf_ == nullptr) {
      if (impl == nullptr) return gradient;
      if (!impl->mesh().is_member()) return {};
      return to_local(gradient, impl->mesh(), Layout::replicated(gradient.sizes()));
    }
    // From a block that has run on plain aliases.
    if (leaf_->gradient_is_deferred() && impl == nullptr && !leaf_->layout_if_any() &&
        gradient.layout() == at::kStrided && !gradient.requires_grad()) {
      return wrap_replicated(gradient, leaf_->mesh(), gradient.device());
    }
    if (leaf_->gradient_is_deferred()) return gradient;
    if (impl != nullptr && &impl->mesh() == &leaf_->mesh() &&
        impl->layout_if_any() == leaf_->layout_if_any()) {
      return gradient;
    }
    return redistribute(gradient, leaf_->mesh(), leaf_->distribution()->with_pending({}));
  }

  const DistributedImpl* leaf_;
  size_t output_;
};

// It goes first, so that the user's hooks see the gradient as it will be stored.
void add_once(std::vector<std::unique_ptr<FunctionPreHook>>& hooks, const DistributedImpl* leaf,
              size_t output) {
  for (const auto& hook : hooks) {
    const FunctionPreHook& known = *hook;
    if (typeid(known) == typeid(LayoutHook) &&
        static_cast<const LayoutHook&>(known).output() == output) {
      return;
    }
  }
  hooks.insert(hooks.begin(), std::make_unique<LayoutHook>(leaf, output));
}

}  // namespace

bool is_only_holder(const at::Tensor& gradient) {
  const auto is_unshared = [](const at::Tensor& tensor) {
    return tensor.use_count() == 1 && local_part_of(tensor).use_count() == 1;
  };
  const at::Tensor& local = local_part_of(gradient);
  if (!local.has_storage() || !is_unshared(gradient)) return false;
  // A product's gradient is a view.
  if (!gradient.is_view()) return local.storage().use_count() == 1;
  const at::Tensor& base =
      torch::autograd::impl::get_view_autograd_meta(gradient)->get_backward_view().base_;
  return is_unshared(base) && local_part_of(base).is_alias_of(local) &&
         local.storage().use_count() == 2;
}

void watch_gradient(const at::Tensor& tensor) {
  torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr) return;
  const DistributedImpl* impl = distributed_impl(tensor);
  if (!meta->grad_fn_) {
    if (meta->requires_grad_) add_once(meta->hooks_, impl, 0);
  } else if (impl == nullptr && at::GradMode::is_enabled()) {
    add_once(tensor.grad_fn()->tensor_pre_hooks(), nullptr, tensor.output_nr());
  } else if (impl == nullptr && torch::autograd::get_current_graph_task_id() == -1) {
    // The forward pass of a user's autograd.Function runs with gradients off.
    add_once(meta->grad_fn_->tensor_pre_hooks(), nullptr, meta->output_nr_);
  }
}

}  // namespace shardwright
