#include "shardwright/runtime/parallel/gradient_reducer.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "shardwright/runtime/comm/agreement.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/parallel/accumulation.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"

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
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl == nullptr) return tensor;
  if (AliasGroup* alias_group = impl->alias_group_if_any()) alias_group->before_read();
  return impl->local();
}

at::ScalarType type_for_sums(const at::Tensor& tensor, bool sums_in_fp32) {
  return sums_in_fp32 && tensor.is_floating_point()
             ? at::promote_types(tensor.scalar_type(), at::kFloat)
             : tensor.scalar_type();
}

}  // namespace

GradientReducer::GradientReducer(const DeviceMesh& mesh, const Parts& data_parts, Options options)
    : GradientSync(mesh, simplified(data_parts)),
      replica_parts_(mesh.replica_parts_in(data_parts_)),
      options_(std::move(options)),
      pending_buckets_(mesh, options_.bucket_bytes) {}

bool GradientReducer::is_current(const std::vector<at::Tensor>& parameters) const {
  return std::ranges::equal(
      parameters, parameters_, [](const at::Tensor& tensor, const Parameter& known) {
        // A weight that is frozen now may thaw before the backward pass of a graph that has it.
        const bool is_in_graph = known.accumulator && known.accumulator.use_count() > 1;
        return tensor.is_same(known.tensor) &&
               (is_in_graph || tensor.requires_grad() == static_cast<bool>(known.accumulator)) &&
               (!known.accumulator ||
                torch::autograd::impl::try_get_grad_accumulator(tensor) == known.accumulator);
      });
}

void GradientReducer::watch(const std::vector<at::Tensor>& parameters) {
  const std::scoped_lock lock(mutex_);
  if (phase_ != Phase::kOutsideStep) return;
  // What a failed backward pass left behind.
  if (torch::autograd::get_current_graph_task_id() == -1 &&
      std::exchange(finish_is_queued_, false)) {
    pending_buckets_.clear();
    if (replica_buckets_) replica_buckets_->clear();
  }
  if (is_current(parameters)) return;
  for (const at::Tensor& tensor : parameters) {
    const DistributedImpl* impl = distributed_impl(tensor);
    TORCH_CHECK(!tensor.requires_grad() ||
                    (options_.has_own_batches ? impl == nullptr
                                              : impl != nullptr && &impl->mesh() == &mesh_),
                "the model has gained a trainable parameter of shape ", tensor.sizes(),
                " since it was parallelized; add all parameters before calling parallelize, and "
                "load weights without assign=True");
  }
  TORCH_CHECK(std::ranges::none_of(parameters_,
                                   [](const Parameter& known) { return known.held.defined(); }),
              "parameters were frozen or replaced while their gradients were being accumulated");
  replica_buckets_.reset();
  parameters_.clear();
  for (const at::Tensor& tensor : parameters) {
    Parameter& parameter = parameters_.emplace_back();
    parameter.tensor = tensor;
    if (!tensor.requires_grad() || !tensor.is_leaf()) continue;
    if (DistributedImpl* impl = distributed_impl(tensor)) impl->defer_gradient();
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
  assign_to_buckets();
}

void GradientReducer::assign_to_buckets() {
  std::vector<Parameter*> trained;
  Shape bytes;
  for (Parameter& parameter : parameters_) {
    if (!parameter.accumulator) continue;
    trained.push_back(&parameter);
    bytes.push_back(parameter.tensor.numel() * parameter.tensor.element_size());
  }
  const std::vector<int> replica = assign_buckets(options_.replica_fusion, bytes);
  const std::vector<int> model = assign_buckets(options_.model_fusion, bytes);
  for (size_t index = 0; index < trained.size(); ++index) {
    trained[index]->replica_bucket = replica.empty() ? -1 : replica[index];
    trained[index]->model_bucket = model.empty() ? -1 : model[index];
  }
}

std::vector<at::Tensor> GradientReducer::foreign_leaves(const at::Tensor& loss) const {
  std::vector<const torch::autograd::Node*> accumulators;
  accumulators.reserve(parameters_.size());
  for (const Parameter& parameter : parameters_)
    accumulators.push_back(parameter.accumulator.get());
  return leaves_besides(accumulators, loss);
}

void GradientReducer::set_per_replica(bool per_replica) {
  per_replica = per_replica && !replica_parts_.empty();
  TORCH_CHECK(
      per_replica == per_replica_ || passes_ % options_.accumulation_steps == 0,
      "forward_backward and a plain backward() cannot share one period of grad_accumulation_step");
  per_replica_ = per_replica;
  if (!per_replica_ || replica_buckets_) return;
  const Parts model_parts = mesh_.grid().parts_besides(data_parts_);
  std::vector<FixedBuckets::Slot> slots;
  for (size_t index = parameters_.size(); index-- > 0;) {
    const Parameter& parameter = parameters_[index];
    if (!parameter.accumulator) continue;
    const at::Tensor shard = shard_of(parameter.tensor);
    const Parts split = layout_of(parameter.tensor)->split_parts();
    slots.push_back({index, without(data_parts_, split).value_or(Parts{}), shard.sizes().vec(),
                     shard.options()
                         .dtype(type_for_sums(shard, options_.sums_in_fp32))
                         .requires_grad(std::nullopt),
                     parameter.replica_bucket, !includes(split, model_parts)});
  }
  // Replicas fill their buckets at different moments between the exchanges of experts, which a
  // backend that matches calls by their order would mix up.
  const bool has_experts = std::ranges::any_of(parameters_, [&](const Parameter& parameter) {
    return overlap(layout_of(parameter.tensor)->split_parts(), data_parts_);
  });
  const bool leave_early =
      !has_experts || mesh_.group_along(data_parts_).prefers_messages(mesh_.device());
  replica_buckets_.emplace(mesh_, slots, options_.bucket_bytes, leave_early);
}

void GradientReducer::begin_step(const Step& step, StepOutline& /*outline*/) {
  const std::scoped_lock lock(mutex_);
  set_per_replica(step.replicas_run_apart);
  for (Parameter& parameter : parameters_) parameter.set_aside = std::exchange(parameter.held, {});
  phase_ = Phase::kGathering;
  scales_sums_ = false;
  late_factor_.reset();
}

void GradientReducer::scale_gradients(const at::Tensor& factor) {
  const std::scoped_lock lock(mutex_);
  const at::NoGradGuard no_grad;
  if (scales_sums_) {
    late_factor_ = factor;
    return;
  }
  GradientFactor shared(factor);
  for (const Parameter& parameter : parameters_) {
    if (parameter.held.defined()) shared.apply_to(shard_of(parameter.held));
  }
}

// An earlier step's gradients join only once this step is known to have succeeded.
void GradientReducer::before_last_backward() {
  const std::scoped_lock lock(mutex_);
  if (options_.accumulation_steps == 1) phase_ = Phase::kReducing;
}

bool GradientReducer::sum_before_scaling() {
  const std::scoped_lock lock(mutex_);
  scales_sums_ = per_replica_ && replica_buckets_ && options_.accumulation_steps == 1;
  if (scales_sums_) phase_ = Phase::kReducing;
  return scales_sums_;
}

void GradientReducer::start_remaining_sums() {
  const std::scoped_lock lock(mutex_);
  const PurposeScope purpose({kReducingGradients});
  flush();
}

std::vector<at::Tensor> GradientReducer::parameters_with_gradients() const {
  std::vector<at::Tensor> tensors;
  const Flags usage = usage_flags();
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const Parameter& parameter = parameters_[index];
    const bool is_used = usage.empty() ? parameter.held.defined() || parameter.set_aside.defined()
                                       : usage[index] != 0;
    if (is_last_pass() && is_used) tensors.push_back(parameter.tensor);
  }
  return tensors;
}

// Keeps pending whatever sums can wait for a bucket.
at::Tensor GradientReducer::in_parameter_layout(size_t index, const at::Tensor& gradient) const {
  if (options_.has_own_batches) return gradient.is_sparse() ? gradient.to_dense() : gradient;
  const LayoutRef parameter = layout_of(parameters_[index].tensor);
  const LayoutRef own = layout_of(gradient);
  Parts waiting;
  // With create_graph, the reduction must be part of the graph.
  if (own->pending().size() == 1 && own->pending()[0].reduce == ReduceOp::kSum &&
      !gradient.requires_grad())
    waiting = own->pending()[0].parts;
  // The replicas' buckets add up the ranks of cp as well.
  if (per_replica_) waiting = united(waiting, mesh_.context().parts()).value_or(Parts{});
  const LayoutRef wanted = parameter->with_pending(
      {{ReduceOp::kSum, without(waiting, parameter->split_parts()).value_or(Parts{})}});
  if (own == wanted && distributed_impl(gradient) != nullptr) return gradient;
  return redistribute(gradient, mesh_, wanted);
}

void GradientReducer::hold(size_t index, const at::Tensor& gradient, bool may_keep) {
  at::Tensor& held = parameters_[index].held;
  if (!held.defined()) {
    // Autograd may hand the same memory to another parameter.
    held = may_keep ? shard_of(gradient).variable_data() : shard_of(gradient).clone();
    if (!options_.has_own_batches) held = wrap(held, layout_of(gradient), mesh_, gradient.device());
  } else if (layout_of(held) == layout_of(gradient)) {
    shard_of(held).add_(shard_of(gradient));
  } else {
    held = in_parameter_layout(index, at::add(held, gradient));
  }
}

at::Tensor GradientReducer::route(size_t index, const at::Tensor& gradient) {
  const LayoutRef layout = layout_of(gradient);
  Parts parts = layout->pending().empty() ? Parts{} : layout->pending()[0].parts;
  if (per_replica_) parts = without(parts, mesh_.context().parts()).value_or(parts);
  if (!parts.empty()) {
    const Parameter& parameter = parameters_[index];
    pending_buckets_.add(
        index, shard_of(gradient).to(type_for_sums(gradient, options_.sums_in_fp32)), parts,
        overlap(parts, data_parts_) ? parameter.replica_bucket : parameter.model_bucket);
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
  if (phase_ == Phase::kOutsideStep && !finish_is_queued_) {
    set_per_replica(options_.has_own_batches);
    finish_is_queued_ = true;
    torch::autograd::Engine::get_default_engine().queue_callback(
        [self = shared_from_this()] { self->finish_plain_backward(); });
  }
  const bool may_keep = is_only_holder(gradient) && !gradient.requires_grad() &&
                        local_part_of(gradient).is_non_overlapping_and_dense();
  at::Tensor laid_out = in_parameter_layout(index, gradient);
  const bool waits = phase_ == Phase::kGathering || !is_last_pass();
  if (waits || parameters_[index].held.defined()) {
    hold(index, laid_out, may_keep && laid_out.is_same(gradient));
    if (waits) return {};
    laid_out = std::exchange(parameters_[index].held, {});
  }
  return route(index, laid_out);
}

void GradientReducer::flush() {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor held = std::exchange(parameters_[index].held, {});
    if (held.defined() && route(index, held).defined()) ready_.emplace_back(index, shard_of(held));
  }
  std::ranges::move(pending_buckets_.finish(), std::back_inserter(ready_));
  if (!per_replica_ || !replica_buckets_) return;
  for (const auto& [index, shard] : std::exchange(ready_, {})) replica_buckets_->add(index, shard);
  replica_buckets_->launch_rest();
}

// Ranks that run one program have used the same parameters, and need no flags.
Flags GradientReducer::usage_flags() const {
  if (!per_replica_ || !replica_buckets_) return {};
  Flags flags(parameters_.size());
  replica_buckets_->write_flags(flags);
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].held.defined() || parameters_[index].set_aside.defined())
      flags[index] |= FixedBuckets::kIsUsed;
  }
  return flags;
}

void GradientReducer::deliver(const Flags& joined, double divisor) {
  Summed summed = std::exchange(ready_, {});
  if (per_replica_ && replica_buckets_) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    summed = replica_buckets_->finish(joined);
  }
  std::optional<GradientFactor> factor;
  if (late_factor_.defined()) factor.emplace(std::exchange(late_factor_, {}));
  for (const auto& [index, shard] : summed) {
    if (factor) factor->apply_to(shard);
    add_to_grad(parameters_[index].tensor, divisor == 1 ? shard : shard.div_(divisor));
  }
}

void GradientReducer::finish_plain_backward() {
  const PurposeScope purpose({kReducingGradients});
  Flags flags;
  {
    const std::scoped_lock lock(mutex_);
    finish_is_queued_ = false;
    const bool reduces = is_last_pass();
    ++passes_;
    if (!reduces) return;
    flush();
    flags = usage_flags();
  }
  if (!flags.empty()) {
    flags = agree(*mesh_.communicator(), mesh_.group_along(data_parts_).ranks(), {std::move(flags)},
                  "the parameters that were used")
                .flags;
  }
  deliver(flags, options_.divisor);
}

Flags GradientReducer::closing_flags(bool has_stopped) {
  const std::scoped_lock lock(mutex_);
  const PurposeScope purpose({kReducingGradients});
  if (has_stopped) {
    for (Parameter& parameter : parameters_) parameter.held.reset();
    pending_buckets_.clear();
  }
  // The other replicas have begun their sums, and wait for this rank's even if it has failed.
  if (phase_ == Phase::kReducing) flush();
  return usage_flags();
}

void GradientReducer::finish_step(const Flags& joined) {
  const PurposeScope purpose({kReducingGradients});
  {
    const std::scoped_lock lock(mutex_);
    for (size_t index = 0; index < parameters_.size(); ++index) {
      if (const at::Tensor earlier = std::exchange(parameters_[index].set_aside, {});
          earlier.defined())
        hold(index, earlier, true);
    }
    const bool has_flushed = std::exchange(phase_, Phase::kOutsideStep) == Phase::kReducing;
    const bool reduces = is_last_pass();
    ++passes_;
    if (!reduces) return;
    if (!has_flushed) flush();
  }
  // A step has weighted its replicas itself.
  deliver(joined, 1);
}

void GradientReducer::abandon_step(bool is_job_alive) {
  const std::scoped_lock lock(mutex_);
  for (Parameter& parameter : parameters_) parameter.held = std::exchange(parameter.set_aside, {});
  ready_.clear();
  late_factor_.reset();
  pending_buckets_.clear();
  if (replica_buckets_ && is_job_alive) replica_buckets_->wait();
  if (replica_buckets_) replica_buckets_->clear();
  phase_ = Phase::kOutsideStep;
}

}  // namespace shardwright
