#include "shardwright/runtime/step/loss_totals.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "shardwright/core/step/program.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/tensor/alias_group.h"

namespace shardwright {

LossTotals::LossTotals(const Options& options, c10::Device device)
    : options_(options), numbers_(at::dtype(at::kDouble).device(device)) {
  divisor_ = options.estimated_weight.defined() ? as_number(options.estimated_weight).clamp_min(1)
                                                : at::ones({}, numbers_);
}

at::Tensor LossTotals::as_number(const at::Tensor& tensor) const {
  const at::NoGradGuard no_grad;
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl != nullptr) expect_data_in_stage(*impl);
  const at::Tensor plain =
      impl != nullptr ? read_shard(tensor, impl->mesh(), Layout::replicated(tensor.sizes()))
                      : tensor;
  // A copy from the host would wait for the device.
  if (plain.is_cpu()) return at::full({}, plain.item<double>(), numbers_);
  return plain.detach().reshape({}).to(numbers_, false, /*copy=*/true);
}

at::Tensor LossTotals::add(const at::Tensor& loss, const at::Tensor& weight,
                           const at::Tensor& divisor) {
  const PurposeScope purpose({"the loss"});
  const at::Tensor value = as_number(loss);
  weights_.push_back(as_number(weight));
  divisors_.push_back(divisor.defined() ? as_number(divisor) : weights_.back());
  losses_.push_back(value);
  return weights_.back();
}

at::Tensor LossTotals::gradient_of(const at::Tensor& loss, const at::Tensor& weight) const {
  at::Tensor share = weight / divisor_;
  if (options_.gradient_factor != 1) share.mul_(options_.gradient_factor);
  share = share.to(loss.device(), loss.scalar_type()).reshape(loss.sizes());
  const DistributedImpl* impl = distributed_impl(loss);
  return impl != nullptr ? wrap_replicated(share, impl->mesh(), loss.device()) : share;
}

at::Tensor LossTotals::sum_over(const Group& group, bool is_complete) {
  const PurposeScope purpose({"the loss"});
  at::Tensor totals = at::zeros({kLossTotalCount}, numbers_);
  if (options_.is_counted && !weights_.empty()) {
    const at::Tensor weights = at::stack(weights_);
    // The mean of no labels is NaN, and counts for nothing.
    const at::Tensor terms = (at::stack(losses_) * weights).masked_fill_(weights == 0, 0);
    totals.slice(0, 0, 2).copy_(at::stack({terms, at::stack(divisors_)}).sum(1));
  }
  if (!is_complete) totals[2].fill_(1);
  totals = group.all_reduce(totals, ReduceOp::kSum);
  weighted_loss_ = totals[0];
  weight_ = options_.estimated_weight.defined() ? totals[1] : divisor_;
  const at::Tensor before = divisor_;
  divisor_ = at::where((weight_ == 0) | (totals[2] != 0), before, weight_);
  return before / divisor_;
}

at::Tensor LossTotals::loss() const { return weighted_loss_ / weight_; }

}  // namespace shardwright
