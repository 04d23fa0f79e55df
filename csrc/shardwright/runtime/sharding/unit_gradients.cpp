// A unit's gradients, from autograd through the flat buffer to the shards' `.grad`.

#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/parallel/accumulation.h"
#include "shardwright/runtime/sharding/unit.h"
#include "shardwright/runtime/tensor/alias_group.h"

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

// The backward pass frees activations as fast as it makes gradients, but glibc can rarely fit one
// into the other's holes, and would keep both. Beside a large unit, the page faults that follow
// cost little.
void return_free_host_memory([[maybe_unused]] const at::Tensor& whole_gradient) {
#ifdef __GLIBC__
  constexpr size_t kLargeUnitBytes = 48U << 20U;
  if (whole_gradient.is_cpu() && whole_gradient.nbytes() >= kLargeUnitBytes) malloc_trim(0);
#endif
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
  // An embedding or a head is a large unit by itself, whose gradient need not be copied.
  const bool is_spare = size() == 1 && is_only_holder(gradient);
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
  const bool adds = std::exchange(parameter.is_in_whole, true);
  const bool is_taken = is_spare && local.is_alias_of(local_part_of(gradient)) &&
                        BufferPool::take_over(whole_gradient_, local);
  if (!is_taken) {
    pool_->fill(whole_gradient_);
    const at::Tensor place = whole_gradient_.as_strided(
        local.sizes(), contiguous_strides(local.sizes()), parameter.whole.begin);
    adds ? place.add_(local) : place.copy_(local);
  }
  has_whole_gradient_ = parameter.is_used = true;
  on_gradient_();
}

void Unit::complete_whole_gradient() {
  pool_->fill(whole_gradient_);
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
  return_free_host_memory(whole_gradient_);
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

void Unit::start_reduce() {
  finish_reduce();
  complete_whole_gradient();
  const bool is_custom = custom_scatter_sum && is_shared();
  if (is_custom) {
    custom_scatter_sum(shards_.ranks(), pieces_of(whole_gradient_));
  } else {
    pool_->fill(scratch_);
  }
  // The first sum goes straight to where it stays, if it need not be converted or moved.
  const bool is_direct = !is_custom && !reduced_.defined() && !options_.offloads &&
                         reduced_type() == whole_gradient_.scalar_type();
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
  if (reduced_.defined()) factor.apply_to(reduced_);
  if (has_whole_gradient_) factor.apply_to(whole_gradient_);
}

void Unit::set_gradient_aside() {
  for (Parameter& parameter : parameters_) parameter.was_used = parameter.is_used;
  if (!has_whole_gradient_) return;
  complete_whole_gradient();
  set_aside_ = std::exchange(
      whole_gradient_, BufferPool::make_hollow(whole_gradient_.numel(), whole_gradient_.options()));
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
  if (const Wait wait = std::exchange(summing_, {})) wait();
  pool_->empty(whole_gradient_);
  has_whole_gradient_ = false;
  reduced_.reset();
  for (Parameter& parameter : parameters_) {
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
  if (!reduced_.defined()) reduced_ = new_reduced_gradient().zero_();
  if (replicas_.size() == 1) return;
  const at::Tensor total = reduced_.to(gathered_.device());
  if (custom_sum) custom_sum(replicas_.ranks(), {total});
  summing_ = [this, total, wait = custom_sum ? Wait() : replicas_.start_sum(total)] {
    if (wait) wait();
    reduced_.copy_(total);
  };
}

void Unit::deliver(std::span<const uint8_t> is_used, double by) {
  if (const Wait wait = std::exchange(summing_, {})) wait();
  if (by != 1) reduced_.div_(by);
  if (on_reduced) on_reduced(reduced_);
  const at::Tensor all = std::exchange(reduced_, {}).to(shard_.scalar_type());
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
