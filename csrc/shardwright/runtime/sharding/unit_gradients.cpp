// A unit's gradients, from autograd through the flat buffer to the shards' `.grad`.

#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/parallel/accumulation.h"
#include "shardwright/runtime/sharding/unit.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"

namespace shardwright {
namespace {

// Takes the gradient, so that autograd stores none.
struct TakeGradient final : torch::autograd::FunctionPreHook {
  explicit TakeGradient(std::function<void(const at::Tensor&)> function)
      : take(std::move(function)) {}

  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    if (gradients[0].defined()) take(gradients[0]);
    return {at::Tensor()};
  }

  std::function<void(const at::Tensor&)> take;
};

at::Tensor hollow_like(const at::Tensor& buffer) {
  return BufferPool::make_hollow(buffer.numel(), buffer.options());
}

}  // namespace

void Unit::watch_leaf(size_t index) {
  Parameter& parameter = parameters_[index];
  if (DistributedImpl* impl = distributed_impl(parameter.leaf)) impl->defer_gradient();
  parameter.accumulator = torch::autograd::impl::grad_accumulator(parameter.leaf);
  parameter.accumulator->add_pre_hook(std::make_unique<TakeGradient>(
      [self = std::weak_ptr(self_), index](const at::Tensor& gradient) {
        if (const auto unit = self.lock()) (*unit)->receive(index, gradient);
      }));
}

void Unit::add_accumulators_to(std::vector<const torch::autograd::Node*>& nodes) const {
  for (const Parameter& parameter : parameters_) nodes.push_back(parameter.accumulator.get());
}

void Unit::receive(size_t index, const at::Tensor& gradient) {
  TORCH_CHECK(
      !gradient.requires_grad(),
      "sharded parameters do not support backward(create_graph=True); use torch.autograd.grad");
  const at::NoGradGuard no_grad;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Parameter& parameter = parameters_[index];
  const bool is_only = is_only_holder(gradient);
  at::Tensor local = gradient.is_sparse() ? gradient.to_dense() : gradient;
  if (const DeviceMesh* mesh = parameter.member.compute_mesh) {
    // In the global view, each replica's share is what the reduction then adds up.
    const Parts copies =
        without(parameter.member.data_parts, parameter.member.compute_layout->split_parts())
            .value_or(Parts{});
    const Parts summed = without(copies, mesh->independent_parts()).value_or(Parts{});
    const LayoutRef& layout = parameter.member.compute_layout;
    local = read_shard(local, *mesh,
                       summed.empty() ? layout : layout->with_pending({{ReduceOp::kSum, summed}}),
                       Reduced::kForget);
  }
  finish_reduce();
  const bool is_spare = is_only && local.is_alias_of(local_part_of(gradient));
  if (keeps_gradients_loose()) {
    keep_loose(parameter, local, is_spare);
  } else if (is_spare && size() == 1 && BufferPool::take_over(whole_gradient_, local)) {
    // An embedding or a head is a large unit by itself, whose gradient need not be copied.
    parameter.is_in_whole = true;
  } else {
    add_to_whole(parameter, local);
  }
  has_whole_gradient_ = parameter.is_used = true;
  on_gradient_();
}

// Shared memory reads each gradient where autograd has left it, and widens it on the way.
bool Unit::keeps_gradients_loose() const {
  const bool has_fitting_total =
      reduced_type() == whole_gradient_.scalar_type() ||
      (reduced_type() == at::kFloat && whole_gradient_.scalar_type() == at::kBFloat16);
  return is_shared() && !custom_scatter_sum && has_fitting_total &&
         shards_.transport().has_loose_sums(whole_gradient_) &&
         BufferPool::is_hollow(whole_gradient_);
}

void Unit::keep_loose(Parameter& parameter, const at::Tensor& gradient, bool is_spare) const {
  const at::ScalarType type = whole_gradient_.scalar_type();
  at::Tensor& kept = parameter.loose_gradient;
  if (kept.defined()) {
    kept = kept.to(type).add_(gradient);
    return;
  }
  const bool can_be_read = gradient.scalar_type() == type ||
                           (gradient.scalar_type() == at::kBFloat16 && type == at::kFloat);
  // Memory that cannot be resized is somebody else's, such as NumPy's.
  kept = is_spare && can_be_read && gradient.is_contiguous() && !gradient.is_neg() &&
                 gradient.storage().resizable()
             ? gradient.variable_data()
             : new_buffer(gradient.sizes(), at::dtype(can_be_read ? gradient.scalar_type() : type))
                   .copy_(gradient);
}

void Unit::add_to_whole(Parameter& parameter, const at::Tensor& gradient) {
  pool_->fill(whole_gradient_);
  const at::Tensor place = whole_gradient_.as_strided(
      gradient.sizes(), contiguous_strides(gradient.sizes()), parameter.whole.begin);
  std::exchange(parameter.is_in_whole, true) ? place.add_(gradient) : place.copy_(gradient);
}

void Unit::complete_whole_gradient() {
  pool_->fill(whole_gradient_);
  for (Parameter& parameter : parameters_) {
    if (const at::Tensor loose = std::exchange(parameter.loose_gradient, {}); loose.defined())
      add_to_whole(parameter, loose);
  }
  // The end of the last gradient that is there. Padding is zeroed too.
  int64_t end = 0;
  for (Parameter& parameter : parameters_) {
    if (!std::exchange(parameter.is_in_whole, true)) continue;
    if (end < parameter.whole.begin) whole_gradient_.slice(0, end, parameter.whole.begin).zero_();
    end = parameter.whole.end;
  }
  whole_gradient_.slice(0, end).zero_();
}

at::ScalarType Unit::reduced_type() const {
  return at::promote_types(shard_.scalar_type(), whole_gradient_.scalar_type());
}

// It becomes the shards' `.grad`, and is not kept: after zero_grad its memory serves the
// activations.
at::Tensor Unit::new_reduced_gradient() const {
  pool_->note_reduction_of(whole_gradient_);
  return new_buffer(shard_.sizes(),
                    shard_.options().dtype(reduced_type()).pinned_memory(shard_.is_pinned()));
}

void Unit::start_download(const at::Tensor& total) {
  finish_download();
  // The pool hands the whole gradient's memory on without asking any stream.
  const at::Tensor staged = total.to(reduced_type(), false, /*copy=*/true);
  downloaded_ = new_reduced_gradient();
  download_ = HostCopy(downloaded_, staged);
  keep_for_stream(staged, side_stream(staged.device(), SideWork::kDownload));
}

void Unit::finish_download() {
  if (!downloaded_.defined()) return;
  download_.wait_on_host();
  const at::Tensor share = std::exchange(downloaded_, {});
  reduced_ = reduced_.defined() ? reduced_.add_(share) : share;
}

void Unit::start_loose_reduce() {
  LooseTerms terms{whole_gradient_.scalar_type()};
  for (Parameter& parameter : parameters_) {
    if (at::Tensor loose = std::exchange(parameter.loose_gradient, {}); loose.defined())
      terms.tensors.emplace_back(parameter.whole.begin, std::move(loose));
  }
  const bool adds = reduced_.defined();
  if (!adds) reduced_ = new_reduced_gradient();
  reducing_ = shards_.start_scatter_sum(terms, pieces_, reduced_, adds);
}

void Unit::start_flat_reduce() {
  complete_whole_gradient();
  const bool is_custom = custom_scatter_sum && is_shared();
  // The first sum goes straight to where it stays, if it need not be converted or moved.
  const bool is_direct = !is_custom && !reduced_.defined() && !options_.offloads &&
                         reduced_type() == whole_gradient_.scalar_type();
  if (is_direct && !is_shared()) {
    reduced_ = std::exchange(whole_gradient_, hollow_like(whole_gradient_));
    return;
  }
  if (is_custom) {
    custom_scatter_sum(shards_.ranks(), pieces_of(whole_gradient_));
  } else {
    pool_->fill(scratch_);
  }
  const at::Tensor total = is_direct ? new_reduced_gradient() : own_piece_of(whole_gradient_);
  reducing_ = [this, is_direct, total,
               wait = is_custom
                          ? Wait()
                          : shards_.start_scatter_sum(whole_gradient_, pieces_, scratch_, total)] {
    if (wait) wait();
    if (options_.offloads && !total.is_cpu()) {
      start_download(total);
    } else if (reduced_.defined()) {
      reduced_.add_(total);
    } else {
      reduced_ = is_direct ? total : new_reduced_gradient().copy_(total);
    }
  };
}

void Unit::start_reduce() {
  finish_reduce();
  keeps_gradients_loose() ? start_loose_reduce() : start_flat_reduce();
  for (Parameter& parameter : parameters_) parameter.is_in_whole = false;
  has_whole_gradient_ = false;
}

void Unit::finish_reduce() {
  const Wait wait = std::exchange(reducing_, {});
  if (!wait) return;
  wait();
  pool_->empty(whole_gradient_);
  pool_->empty(scratch_);
}

void Unit::scale_gradients(GradientFactor& factor) {
  finish_reduce();
  finish_download();
  finish_replica_sum();
  if (summed_.defined()) factor.apply_to(summed_);
  if (reduced_.defined()) factor.apply_to(reduced_);
  if (has_whole_gradient_ && !BufferPool::is_hollow(whole_gradient_))
    factor.apply_to(whole_gradient_);
  for (Parameter& parameter : parameters_) {
    at::Tensor& loose = parameter.loose_gradient;
    if (loose.defined()) factor.apply_to(loose = loose.to(whole_gradient_.dtype()));
  }
}

void Unit::set_gradient_aside() {
  for (Parameter& parameter : parameters_) parameter.was_used = parameter.is_used;
  if (!has_whole_gradient_) return;
  complete_whole_gradient();
  set_aside_ = std::exchange(whole_gradient_, hollow_like(whole_gradient_));
  for (Parameter& parameter : parameters_) parameter.is_in_whole = false;
  has_whole_gradient_ = false;
}

void Unit::take_gradient_back() {
  if (!set_aside_.defined()) return;
  if (has_whole_gradient_) {
    complete_whole_gradient();
    set_aside_.add_(whole_gradient_);
  }
  whole_gradient_ = std::exchange(set_aside_, {});
  for (Parameter& parameter : parameters_) parameter.is_in_whole = true;
  has_whole_gradient_ = true;
}

void Unit::drop_gradients() {
  finish_reduce();
  finish_download();
  finish_replica_sum();
  pool_->empty(whole_gradient_);
  has_whole_gradient_ = false;
  reduced_.reset();
  summed_.reset();
  for (Parameter& parameter : parameters_) {
    parameter.loose_gradient.reset();
    parameter.is_in_whole = false;
    parameter.is_used = set_aside_.defined() && parameter.was_used;
  }
  take_gradient_back();
}

bool Unit::is_trained() const {
  return std::ranges::any_of(
      parameters_, [](const Parameter& parameter) { return parameter.leaf.requires_grad(); });
}

void Unit::add_used_shards_to(std::vector<at::Tensor>& shards) const {
  for (const Parameter& parameter : parameters_) {
    if (parameter.is_used) shards.push_back(parameter.member.shard);
  }
}

void Unit::write_usage(std::span<uint8_t> flags) const {
  for (size_t index = 0; index < parameters_.size(); ++index)
    flags[index] = parameters_[index].is_used ? 1 : 0;
}

void Unit::start_replica_sum() {
  finish_reduce();
  finish_download();
  finish_replica_sum();
  const at::Tensor own =
      reduced_.defined() ? std::exchange(reduced_, {}) : new_reduced_gradient().zero_();
  const at::Tensor total = has_replicas() ? own.to(gathered_.device()) : own;
  const bool is_custom = custom_sum && has_replicas();
  if (is_custom) custom_sum(replicas_.ranks(), {total});
  summing_ = [this, own, total, wait = is_custom ? Wait() : replicas_.start_sum(total)] {
    if (wait) wait();
    if (!own.is_same(total)) own.copy_(total);
    summed_ = summed_.defined() ? summed_.add_(own) : own;
  };
}

void Unit::finish_replica_sum() {
  if (const Wait wait = std::exchange(summing_, {})) wait();
}

void Unit::deliver(std::span<const uint8_t> is_used, double by) {
  finish_replica_sum();
  pool_->end_pass();
  if (by != 1) summed_.div_(by);
  if (on_reduced) on_reduced(summed_);
  const at::Tensor all = std::exchange(summed_, {}).to(shard_.scalar_type());
  for (size_t index = 0; index < parameters_.size(); ++index) {
    Parameter& parameter = parameters_[index];
    parameter.is_used = false;
    if (is_used[index] == 0) continue;
    add_to_grad(parameter.member.shard,
                all.as_strided(parameter.own_view.sizes(), parameter.own_view.strides(),
                               parameter.own.begin)
                    .variable_data(),
                true);
  }
}

}  // namespace shardwright
