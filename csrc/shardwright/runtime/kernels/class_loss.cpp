// cross_entropy, nll_loss and log_softmax, with the batch and the classes split in any way.

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "shardwright/runtime/head/fused_losses.h"
#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/kernels/split_softmax.h"
#include "shardwright/runtime/tensor/alias_group.h"

namespace shardwright {
namespace {

// (all before `dim`, `dim`, all after it)
at::Tensor around(const at::Tensor& tensor, size_t dim) {
  const at::IntArrayRef sizes = tensor.sizes();
  return tensor.reshape(
      {element_count(sizes.slice(0, dim)), sizes[dim], element_count(sizes.slice(dim + 1))});
}

// One call of a loss. Class indices and class weights are small, and every rank has them whole, so
// that all ranks refuse a bad target and agree on the denominator without talking.
class ClassLoss {
 public:
  ClassLoss(Invocation& call, const Decision& decision)
      : call_(call),
        decision_(decision),
        takes_logits_(call.index_of("label_smoothing").has_value()),
        smoothing_(takes_logits_ ? call.argument("label_smoothing").toDouble() : 0),
        ignored_(call.argument("ignore_index").toInt()),
        reduction_(call.argument("reduction").toInt()),
        class_dim_(call.operands[0].tensor.dim() == 1 ? 0 : 1),
        classes_(decision.inputs[0].to->dims()[class_dim_][0]),
        has_probabilities_(call.operands[1].tensor.sizes() == call.operands[0].tensor.sizes()) {
    if (!has_probabilities_) whole_target_ = whole_operand(call, 1);
    if (call.operands.size() > 2) whole_weight_ = whole_operand(call, 2);
  }

  at::Tensor run() {
    const bool fuses = can_fuse();
    if (decision_.split_parts.empty() && !fuses) {
      at::Tensor loss = run_natively(reduction_);
      if (LabelCounter::current() != nullptr) report_count(denominator());
      return loss;
    }
    check_arguments();
    const at::Tensor divisor = denominator();
    report_count(divisor);
    at::Tensor losses = fuses ? run_on_deferred_scores() : run_on_held_scores();
    if (reduction_ == at::Reduction::None) return losses.reshape(decision_.outputs[0].local_sizes);
    const at::ScalarType type = losses.scalar_type();
    losses = losses.sum(at::toOpMathType(type));
    if (reduction_ == at::Reduction::Sum) return losses.to(type);
    // With no live label the loss is NaN, as in one process, and the gradient zero.
    const at::Tensor is_void = divisor == 0;
    return at::where(is_void, NAN, losses / divisor.masked_fill(is_void, 1)).to(type);
  }

 private:
  // Probabilities, and smoothing by class weights, are as large as the logits themselves.
  bool can_fuse() const {
    return !has_probabilities_ && !decision_.inputs[0].move &&
           !(smoothing_ > 0 && whole_weight_.defined()) &&
           can_fuse_class_loss(call_.operands[0].tensor, static_cast<int64_t>(class_dim_),
                               takes_logits_);
  }

  void report_count(const at::Tensor& count) const {
    LabelCounter* counter = LabelCounter::current();
    // A loss without a gradient is only a metric.
    if (counter == nullptr ||
        (counter->ignores_metrics && !call_.operands[0].tensor.requires_grad()))
      return;
    counter->counts.push_back(count);
    counter->saw_only_means = counter->saw_only_means && reduction_ == at::Reduction::Mean;
  }

  void check_arguments() const {
    TORCH_CHECK(smoothing_ >= 0 && smoothing_ <= 1,
                "label_smoothing must be between 0.0 and 1.0. Got: ", smoothing_);
    if (has_probabilities_) {
      TORCH_CHECK(takes_logits_ && call_.operands[1].tensor.is_floating_point(),
                  "a target of the input's shape must hold class probabilities, for cross_entropy");
      TORCH_CHECK(ignored_ < 0, "ignore_index is not supported for floating point target");
      return;
    }
    check_indices(whole_target_, classes_.extent, ignored_, "Target");
    TORCH_CHECK(call_.operands.size() < 3 || !call_.operands[2].tensor.requires_grad() ||
                    !at::GradMode::is_enabled(),
                "a loss on class indices is not differentiable with respect to its class weights");
  }

  // The weight of each target's own class, and zero for a target that is ignored.
  at::Tensor weights_of(const at::Tensor& target, at::ScalarType type) const {
    const at::Tensor is_live = target.to(at::kLong) != ignored_;
    if (!whole_weight_.defined()) return is_live.to(type);
    return whole_weight_.to(type).take(target.to(at::kLong) * is_live) * is_live;
  }

  at::Tensor denominator() const {
    const at::Tensor& scores = call_.operands[0].tensor;
    const at::ScalarType type = at::toOpMathType(scores.scalar_type());
    if (!has_probabilities_) return weights_of(whole_target_, type).sum();
    return at::full({}, scores.numel() / std::max<int64_t>(classes_.extent, 1),
                    scores.options().dtype(type));
  }

  at::Tensor local_target() const {
    if (has_probabilities_) return local_operand(call_, decision_, 1);
    return read_shard(whole_target_, call_.mesh(), decision_.inputs[1].to);
  }

  at::Tensor run_natively(int64_t reduction) const {
    const at::Tensor scores = local_operand(call_, decision_, 0);
    const at::Tensor target = local_target();
    std::optional<at::Tensor> weight;
    if (whole_weight_.defined()) weight = local_operand(call_, decision_, 2);
    if (!takes_logits_) return at::nll_loss_nd(scores, target, weight, reduction, ignored_);
    return at::cross_entropy_loss(scores, target, weight, reduction, ignored_, smoothing_);
  }

  // Each rank needs only the gradient of its own term, so the others' join as constants.
  at::Tensor sum_of_terms(const at::Tensor& own) const {
    const Group& group = call_.mesh().group_along(classes_.parts);
    const at::Tensor terms = group.all_reduce(own.detach().contiguous(), ReduceOp::kSum);
    return terms + at::where(own.isfinite(), own - own.detach(), 0);
  }

  at::Tensor run_on_deferred_scores() const {
    const at::Tensor& scores = call_.operands[0].tensor;
    const at::ScalarType type = at::toOpMathType(scores.scalar_type());
    const at::Tensor target = local_target().to(at::kLong).reshape({-1, 1, 1});
    const at::Tensor losses =
        fused_class_loss(scores, static_cast<int64_t>(class_dim_), weigh_indices(target, type),
                         weights_of(target, type));
    return takes_logits_ || !classes_.is_split() ? losses : sum_of_terms(losses);
  }

  at::Tensor run_on_held_scores() const {
    if (!classes_.is_split()) return run_natively(at::Reduction::None);
    const at::Tensor scores = around(local_operand(call_, decision_, 0), class_dim_);
    const ClassWeights weights =
        has_probabilities_
            ? weigh_probabilities()
            : weigh_indices(
                  local_target().to(at::kLong).reshape({scores.size(0), 1, scores.size(2)}),
                  at::toOpMathType(scores.scalar_type()));
    const Group& group = call_.mesh().group_along(classes_.parts);
    const ClassShard shard{classes_.held_at(call_.mesh().coordinate()).begin, classes_.extent};
    if (takes_logits_) return split_cross_entropy(scores, weights, shard, group);

    const at::Tensor own =
        weights.index.defined()
            ? -at::where(weights.at_index != 0, scores.gather(1, weights.index), 0) *
                  weights.at_index
            : scores.sum(1, true);
    return sum_of_terms(own).to(scores.scalar_type());
  }

  ClassWeights weigh_probabilities() const {
    at::Tensor dense = around(local_target(), class_dim_);
    if (smoothing_ > 0)
      dense = dense * (1 - smoothing_) + smoothing_ / static_cast<double>(classes_.extent);
    if (whole_weight_.defined()) dense = dense * around(local_operand(call_, decision_, 2), 0);
    return {dense, {}, {}};
  }

  ClassWeights weigh_indices(const at::Tensor& target, at::ScalarType type) const {
    const Range held = classes_.held_at(call_.mesh().coordinate());
    if (held.size() == 0) return {};
    const at::Tensor is_own = (target >= held.begin) & (target < held.end);
    ClassWeights weights{{}, (target - held.begin) * is_own, weights_of(target, type) * is_own};
    if (smoothing_ == 0) return weights;
    weights.at_index *= 1 - smoothing_;
    weights.dense =
        (target != ignored_).to(type) * (smoothing_ / static_cast<double>(classes_.extent));
    if (whole_weight_.defined()) {
      weights.dense = weights.dense * around(whole_weight_.slice(0, held.begin, held.end), 0);
    }
    return weights;
  }

  Invocation& call_;
  const Decision& decision_;
  bool takes_logits_;
  double smoothing_;
  int64_t ignored_;
  int64_t reduction_;
  size_t class_dim_;
  const Factor& classes_;
  bool has_probabilities_;
  at::Tensor whole_target_;
  at::Tensor whole_weight_;
};

}  // namespace

at::Tensor class_loss_kernel(Invocation& call, const Decision& decision) {
  if (!decision.complaint.empty()) {
    TORCH_CHECK_VALUE(!current_loss_parallel().strict, decision.complaint,
                      " Split them so, or pass strict=False.");
    TORCH_WARN(decision.complaint, " Taking the general path.");
  }
  return ClassLoss(call, decision).run();
}

at::Tensor log_softmax_kernel(Invocation& call, const Decision& decision) {
  at::Tensor scores = local_operand(call, decision, 0);
  if (const auto type = call.argument("dtype").toOptional<at::ScalarType>())
    scores = scores.to(*type);
  const int64_t dim = at::maybe_wrap_dim(call.argument("dim").toInt(), scores.dim());
  const Parts parts = parts_of(decision.inputs[0].to->dims()[dim]);
  if (parts.empty()) return at::log_softmax(scores, dim);
  return split_log_softmax(around(scores, dim), call.mesh().group_along(parts))
      .reshape(scores.sizes());
}

}  // namespace shardwright
