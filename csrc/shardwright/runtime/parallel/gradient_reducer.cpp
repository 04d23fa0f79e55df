#include "shardwright/runtime/parallel/gradient_reducer.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/family.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

using torch::autograd::variable_list;

// Runs only when a gradient is about to be accumulated, so `torch.autograd.grad` is left alone.
class ReducerHook final : public torch::autograd::FunctionPreHook {
 public:
  ReducerHook(std::weak_ptr<GradientReducer> reducer, size_t index, std::weak_ptr<bool> is_watched)
      : reducer_(std::move(reducer)), index_(index), is_watched_(std::move(is_watched)) {}

  variable_list operator()(const variable_list& gradients) override {
    const std::shared_ptr<GradientReducer> reducer = reducer_.lock();
    if (!reducer || is_watched_.expired() || !gradients[0].defined()) return gradients;
    return {reducer->receive(index_, gradients[0])};
  }

 private:
  std::weak_ptr<GradientReducer> reducer_;
  size_t index_;
  std::weak_ptr<bool> is_watched_;
};

at::Tensor shard_of(const at::Tensor& tensor) {
  const DistributedImpl& impl = expect_distributed(tensor);
  if (Family* family = impl.family_if_any()) family->before_read();
  return impl.local();
}

}  // namespace

GradientReducer::GradientReducer(const DeviceMesh& mesh, Parts replica_parts, int64_t bucket_bytes)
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
                " since it was parallelized; add all parameters before calling parallelize");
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
    parameter.accumulator->add_pre_hook(std::make_unique<ReducerHook>(
        weak_from_this(), parameters_.size() - 1, parameter.is_watched));
  }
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
  at::Tensor& stored = parameter.mutable_grad();
  stored = stored.defined() ? stored.add_(gradient) : gradient;
  if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(parameter)) (*hook)(parameter);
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
}

}  // namespace shardwright
