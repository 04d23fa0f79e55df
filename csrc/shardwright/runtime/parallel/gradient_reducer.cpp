#include "shardwright/runtime/parallel/gradient_reducer.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/family.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

using torch::autograd::variable_list;

using torch::autograd::impl::post_acc_grad_hooks;

constexpr std::string_view kReducingGradients = "the parameters' gradients";

// The user's post-accumulate hook must not run until `.grad` has the gradient, so it is set aside
// while autograd accumulates nothing.
using HookSetAside = std::shared_ptr<std::unique_ptr<torch::autograd::PostAccumulateGradHook>>;

// Runs only when a gradient is about to be accumulated, so `torch.autograd.grad` is left alone.
struct BeforeAccumulation final : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& gradients) override {
    const std::shared_ptr<GradientReducer> owner = reducer.lock();
    if (!owner || is_watched.expired() || !gradients[0].defined()) return gradients;
    at::Tensor complete = owner->receive(index, gradients[0]);
    if (!complete.defined()) *set_aside = std::move(post_acc_grad_hooks(*parameter));
    return {std::move(complete)};
  }

  std::weak_ptr<GradientReducer> reducer;
  size_t index = 0;
  std::weak_ptr<bool> is_watched;
  // The node that owns this hook owns the tensor too.
  const at::Tensor* parameter = nullptr;
  HookSetAside set_aside;
};

struct AfterAccumulation final : torch::autograd::FunctionPostHook {
  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    if (*set_aside) post_acc_grad_hooks(*parameter) = std::move(*set_aside);
    return outputs;
  }

  const at::Tensor* parameter = nullptr;
  HookSetAside set_aside;
};

at::Tensor shard_of(const at::Tensor& tensor) {
  const DistributedImpl& impl = expect_distributed(tensor);
  if (Family* family = impl.family_if_any()) family->before_read();
  return impl.local();
}

}  // namespace

GradientReducer::GradientReducer(const DeviceMesh& mesh, const Parts& replica_parts,
                                 int64_t bucket_bytes)
    : mesh_(mesh),
      replica_parts_(simplified(replica_parts)),
      bucket_bytes_(bucket_bytes),
      pending_buckets_(mesh, bucket_bytes) {}

bool GradientReducer::is_current(const std::vector<at::Tensor>& parameters) const {
  return std::ranges::equal(
      parameters, parameters_, [](const at::Tensor& tensor, const Parameter& known) {
        return tensor.is_same(known.tensor) &&
               tensor.requires_grad() == static_cast<bool>(known.accumulator) &&
               (!known.accumulator ||
                torch::autograd::impl::try_get_grad_accumulator(tensor) == known.accumulator);
      });
}

void GradientReducer::watch(const std::vector<at::Tensor>& parameters) {
  const std::scoped_lock lock(mutex_);
  if (phase_ != Phase::kOutsideStep) return;
  // What a failed backward pass left behind.
  if (torch::autograd::get_current_graph_task_id() == -1) pending_buckets_.clear();
  if (is_current(parameters)) return;
  for (const at::Tensor& tensor : parameters) {
    const DistributedImpl* impl = distributed_impl(tensor);
    TORCH_CHECK(!tensor.requires_grad() || (impl != nullptr && &impl->mesh() == &mesh_),
                "the model has gained a trainable parameter of shape ", tensor.sizes(),
                " since it was parallelized; add all parameters before calling parallelize, and "
                "load weights without assign=True");
  }
  replica_buckets_.reset();
  parameters_.clear();
  for (const at::Tensor& tensor : parameters) {
    Parameter& parameter = parameters_.emplace_back();
    parameter.tensor = tensor;
    if (!tensor.requires_grad() || !tensor.is_leaf()) continue;
    distributed_impl(tensor)->defer_gradient();
    parameter.is_watched = std::make_shared<bool>(true);
    parameter.accumulator = torch::autograd::impl::grad_accumulator(tensor);
    auto before = std::make_unique<BeforeAccumulation>();
    auto after = std::make_unique<AfterAccumulation>();
    before->reducer = weak_from_this();
    before->index = parameters_.size() - 1;
    before->is_watched = parameter.is_watched;
    before->parameter = after->parameter =
        &static_cast<torch::autograd::AccumulateGrad&>(*parameter.accumulator).variable;
    before->set_aside = after->set_aside = std::make_shared<HookSetAside::element_type>();
    parameter.accumulator->add_pre_hook(std::move(before));
    parameter.accumulator->add_post_hook(std::move(after));
  }
}

std::vector<at::Tensor> GradientReducer::foreign_leaves(const at::Tensor& loss) const {
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  for (const Parameter& parameter : parameters_) seen.insert(parameter.accumulator.get());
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

void GradientReducer::begin_step(bool per_replica) {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(phase_ == Phase::kOutsideStep, "forward_backward is already running on this model");
  per_replica_ = per_replica && !replica_parts_.empty();
  if (per_replica_ && !replica_buckets_) {
    const Parts model_parts = without(mesh_.grid().all_axes(), replica_parts_).value_or(Parts{});
    std::vector<FixedBuckets::Slot> slots;
    for (size_t index = parameters_.size(); index-- > 0;) {
      const at::Tensor& tensor = parameters_[index].tensor;
      if (!parameters_[index].accumulator) continue;
      slots.push_back(
          {index, shard_of(tensor), !includes(layout_of(tensor)->split_parts(), model_parts)});
    }
    replica_buckets_.emplace(mesh_.group_along(replica_parts_), slots, bucket_bytes_);
  }
  phase_ = Phase::kGathering;
  if (per_replica_) mesh_.set_independent_parts(replica_parts_);
}

void GradientReducer::before_last_backward(double scale) {
  const std::scoped_lock lock(mutex_);
  phase_ = Phase::kReducing;
  for (const Parameter& parameter : parameters_) {
    if (parameter.held.defined() && scale != 1) shard_of(parameter.held).mul_(scale);
  }
}

// Keeps pending whatever sums can wait for a bucket.
at::Tensor GradientReducer::in_parameter_layout(size_t index, const at::Tensor& gradient) const {
  const LayoutRef parameter = layout_of(parameters_[index].tensor);
  const LayoutRef own = layout_of(gradient);
  LayoutRef wanted = parameter;
  // With create_graph, the reduction must be part of the graph.
  if (own->pending().size() == 1 && own->pending()[0].reduce == ReduceOp::kSum &&
      !gradient.requires_grad()) {
    const Parts waiting =
        without(own->pending()[0].parts, parameter->split_parts()).value_or(Parts{});
    wanted = parameter->with_pending({{ReduceOp::kSum, waiting}});
  }
  if (own == wanted && distributed_impl(gradient) != nullptr) return gradient;
  return redistribute(gradient, mesh_, wanted);
}

void GradientReducer::hold(size_t index, const at::Tensor& gradient) {
  at::Tensor& held = parameters_[index].held;
  if (!held.defined()) {
    // Autograd may hand the same memory to another parameter.
    held = wrap(shard_of(gradient).clone(), layout_of(gradient), mesh_, gradient.device());
  } else if (layout_of(held) == layout_of(gradient)) {
    shard_of(held).add_(shard_of(gradient));
  } else {
    held = in_parameter_layout(index, at::add(held, gradient));
  }
}

at::Tensor GradientReducer::route(size_t index, const at::Tensor& gradient) {
  const LayoutRef& layout = distributed_impl(gradient)->layout_if_any();
  if (layout && !layout->pending().empty()) {
    pending_buckets_.add(index, shard_of(gradient), layout->pending()[0].parts);
  } else if (per_replica_ && replica_buckets_) {
    replica_buckets_->add(index, shard_of(gradient));
  } else {
    return gradient;
  }
  return {};
}

at::Tensor GradientReducer::receive(size_t index, const at::Tensor& gradient) {
  const std::scoped_lock lock(mutex_);
  const PurposeScope purpose({kReducingGradients});
  at::Tensor laid_out = in_parameter_layout(index, gradient);
  if (phase_ == Phase::kGathering || parameters_[index].held.defined()) {
    hold(index, laid_out);
    if (phase_ == Phase::kGathering) return {};
    laid_out = std::exchange(parameters_[index].held, {});
  }
  at::Tensor complete = route(index, laid_out);
  const int task = torch::autograd::get_current_graph_task_id();
  if (phase_ == Phase::kOutsideStep && !complete.defined() &&
      std::exchange(finishing_task_, task) != task) {
    torch::autograd::Engine::get_default_engine().queue_callback(
        [self = shared_from_this()] { self->finish_reductions(); });
  }
  return complete;
}

void GradientReducer::finish_reductions() {
  const PurposeScope purpose({kReducingGradients});
  Summed summed;
  {
    const std::scoped_lock lock(mutex_);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    summed = pending_buckets_.finish();
    if (per_replica_ && replica_buckets_) {
      for (const auto& [index, shard] : summed) replica_buckets_->add(index, shard);
      summed = replica_buckets_->finish();
    }
  }
  for (const auto& [index, shard] : summed) deliver(index, shard);
}

void GradientReducer::deliver(size_t index, const at::Tensor& shard) const {
  const at::NoGradGuard no_grad;
  const at::Tensor& parameter = parameters_[index].tensor;
  const at::Tensor gradient =
      wrap(shard, layout_of(parameter), mesh_, parameter.device(), dense_strides_of(parameter));
  distributed_impl(gradient)->set_origin(~distributed_impl(parameter)->origin());
  at::Tensor& stored = parameter.mutable_grad();
  stored = stored.defined() ? stored.add_(gradient) : gradient;
  if (const auto& hook = post_acc_grad_hooks(parameter)) (*hook)(parameter);
}

void GradientReducer::finish_step() {
  // Parameters that the last micro-batch did not use.
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor held = std::exchange(parameters_[index].held, {});
    if (held.defined() && route(index, held).defined()) deliver(index, shard_of(held));
  }
  finish_reductions();
  abandon_step();
}

void GradientReducer::abandon_step() {
  const std::scoped_lock lock(mutex_);
  for (Parameter& parameter : parameters_) parameter.held.reset();
  pending_buckets_.clear();
  if (replica_buckets_) replica_buckets_->clear();
  phase_ = Phase::kOutsideStep;
  per_replica_ = false;
  mesh_.set_independent_parts({});
}

}  // namespace shardwright
