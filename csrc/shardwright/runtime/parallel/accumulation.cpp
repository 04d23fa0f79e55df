#include "shardwright/runtime/parallel/accumulation.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {

void add_to_grad(const at::Tensor& parameter, const at::Tensor& shard, bool runs_tensor_hooks) {
  const at::NoGradGuard no_grad;
  at::Tensor gradient = shard.to(parameter.scalar_type());
  if (const DistributedImpl* impl = distributed_impl(parameter)) {
    gradient = wrap(gradient, impl->distribution(), impl->mesh(), parameter.device(),
                    dense_strides_of(parameter));
    distributed_impl(gradient)->set_origin(~impl->origin());
  } else {
    gradient = with_strides(gradient, dense_strides_of(parameter));
  }
  if (runs_tensor_hooks) {
    for (const auto& hook : torch::autograd::impl::hooks(parameter))
      gradient = (*hook)({gradient})[0];
    if (const DistributedImpl* impl = distributed_impl(parameter);
        layout_of(gradient) != layout_of(parameter))
      gradient = redistribute(gradient, impl->mesh(), impl->distribution());
  }
  at::Tensor& stored = parameter.mutable_grad();
  stored = stored.defined() ? stored.add_(gradient) : gradient;
  if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(parameter)) (*hook)(parameter);
}

void GradientFactor::apply_to(const at::Tensor& gradient) {
  if (gradient.is_cpu()) {
    if (!on_host_) on_host_ = factor_.item<double>();
    if (*on_host_ != 1) gradient.mul_(*on_host_);
    return;
  }
  // A factor without dimensions would be rounded to a half-precision gradient's type.
  gradient.mul_(
      factor_.to(at::toOpMathType(gradient.scalar_type())).view(Shape(gradient.dim(), 1)));
}

void pass_gradients_on(const std::vector<std::pair<at::Tensor, at::Tensor>>& parameters_and_leaves,
                       const std::optional<at::Tensor>& factor) {
  const at::NoGradGuard no_grad;
  GradientFactor shared(factor.value_or(at::Tensor()));
  for (const auto& [parameter, leaf] : parameters_and_leaves) {
    at::Tensor local = std::exchange(leaf.mutable_grad(), {}).to_dense();
    const DistributedImpl& impl = expect_distributed(parameter);
    // A user's autograd.Function may have made it distributed.
    if (distributed_impl(local) != nullptr)
      local = to_local(local, impl.mesh(), impl.distribution());
    if (factor) shared.apply_to(local);
    torch::autograd::variable_list gradients{
        wrap_replicated(std::move(local), impl.mesh(), parameter.device())};
    for (const auto& hook : torch::autograd::impl::hooks(parameter)) gradients = (*hook)(gradients);
    // Not through the engine, which would keep a reference, and so have the gradient copied.
    const auto accumulator = torch::autograd::impl::grad_accumulator(parameter);
    for (const auto& hook : accumulator->pre_hooks()) gradients = (*hook)(gradients);
    if (gradients[0].defined()) add_to_grad(parameter, expect_distributed(gradients[0]).local());
    for (const auto& hook : accumulator->post_hooks()) (*hook)({}, gradients);
  }
}

std::vector<at::Tensor> leaves_besides(
    const std::vector<const torch::autograd::Node*>& accumulators, const at::Tensor& loss) {
  std::unordered_set<const torch::autograd::Node*> seen(accumulators.begin(), accumulators.end());
  seen.insert(nullptr);
  std::vector<at::Tensor> leaves;
  std::vector<const torch::autograd::Node*> waiting{loss.grad_fn().get()};
  while (!waiting.empty()) {
    const torch::autograd::Node* node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    for (const auto& edge : node->next_edges()) waiting.push_back(edge.function.get());
    if (node->num_outputs() > 0) continue;
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node))
      leaves.push_back(leaf->variable);
  }
  return leaves;
}

}  // namespace shardwright
