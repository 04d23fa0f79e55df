#include "shardwright/runtime/kernels/split_softmax.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include <bit>

#include "shardwright/runtime/kernels/softmax_lanes.h"

namespace shardwright {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The largest local score of each row, kept finite so that differences from it are never NaN.
at::Tensor local_peak(const at::Tensor& scores, at::ScalarType type) {
  const double lowest = type == at::kDouble ? std::numeric_limits<double>::lowest()
                                            : std::numeric_limits<float>::lowest();
  if (scores.size(1) == 0) {
    return at::full({scores.size(0), 1, scores.size(2)}, lowest, scores.options().dtype(type));
  }
  return scores.amax(1, true).to(type).clamp_min_(lowest);
}

// log(sum(exp(scores))) is `peak + log_mass`. The two stay apart because their sum would round away
// the second when scores are large.
struct Normalizer {
  at::Tensor peak;
  at::Tensor log_mass;
};

// Takes each rank's peak, and its sum of exp(score - peak), stacked by rank.
Normalizer merge(const at::Tensor& peaks, const at::Tensor& masses) {
  const at::Tensor peak = peaks.amax(0);
  return {peak, (masses * (peaks - peak).exp_()).sum(0).log_()};
}

bool follows_cpu_lanes(const at::Tensor& scores, const ClassShard& classes) {
  return scores.is_cpu() && scores.scalar_type() == at::kFloat && scores.size(2) == 1 &&
         classes.count >= kFewestClassesForLanes;
}

// Each rank's message ends with its first class and its lane sums. See softmax_lanes.h.
at::Tensor mass_as_in_one_process(const at::Tensor& terms, const at::Tensor& own_peak,
                                  const at::Tensor& messages, const ClassShard& classes,
                                  const Group& group) {
  const at::Tensor peaks = messages.narrow(2, 0, 1);
  const at::Tensor peak = peaks.amax(0);
  const at::Tensor is_before = messages.narrow(2, -kLaneCount - 1, 1) < classes.first;
  const at::Tensor carried =
      (messages.narrow(2, -kLaneCount, kLaneCount) * (peaks - peak).exp_() * is_before).sum(0);
  return group.all_reduce(
      continue_lanes(terms, classes.first, (own_peak - peak).exp_().contiguous(),
                     carried.contiguous()),
      ReduceOp::kSum);
}

void refuse_second_derivative() {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "a softmax over split classes has no second derivative; redistribute the logits so "
              "that their classes are whole");
}

struct SplitCrossEntropy : torch::autograd::Function<SplitCrossEntropy> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& scores,
                            const std::optional<at::Tensor>& dense, const ClassWeights& weights,
                            const ClassShard& classes, const Group* group) {
    const at::Tensor peak = local_peak(scores, at::toOpMathType(scores.scalar_type()));
    const at::Tensor shifted = scores - peak;
    at::Tensor weight = at::zeros_like(peak);
    at::Tensor weighted = at::zeros_like(peak);
    if (dense) {
      weight += dense->expand_as(scores).sum(1, true, weight.scalar_type());
      weighted += (shifted * *dense).sum(1, true);
    }
    if (weights.index.defined()) {
      weight += weights.at_index;
      // A score of -inf at a class that does not count must not turn into NaN.
      weighted +=
          at::where(weights.at_index != 0, shifted.gather(1, weights.index) * weights.at_index, 0);
    }
    const at::Tensor terms = shifted.exp_().contiguous();

    std::vector<at::Tensor> message{peak, terms.sum(1, true), weight, weighted};
    const bool follows_lanes = follows_cpu_lanes(scores, classes);
    if (follows_lanes) {
      message.insert(message.end(),
                     {at::full_like(peak, classes.first), sum_by_lane(terms, classes.first)});
    }
    const at::Tensor messages = group->all_gather(at::cat(message, 1).contiguous());
    const auto all = messages.narrow(2, 0, kLossStatisticCount).split(1, 2);
    Normalizer normalizer = merge(all[0], all[1]);
    if (follows_lanes) {
      normalizer.log_mass = mass_as_in_one_process(terms, peak, messages, classes, *group).log();
    }
    const at::Tensor gap = (normalizer.peak - all[0]) + normalizer.log_mass;
    context->save_for_backward({scores, dense.value_or(at::Tensor()), weights.index,
                                weights.at_index, normalizer.peak, normalizer.log_mass,
                                all[2].sum(0)});
    return (at::where(all[2] != 0, all[2] * gap, 0) - all[3]).sum(0).to(scores.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& scores = saved[0];
    const ClassWeights weights{saved[1], saved[2], saved[3]};
    const Normalizer normalizer{saved[4], saved[5]};
    const at::Tensor gradient = gradients[0].to(normalizer.peak.scalar_type());

    at::Tensor result = scores - normalizer.peak;
    at::Tensor dense_gradient;
    if (weights.dense.defined() && context->needs_input_grad(1)) {
      dense_gradient =
          ((normalizer.log_mass - result) * gradient).sum_to_size(weights.dense.sizes());
    }
    result.exp_().mul_(gradient * saved[6] / normalizer.log_mass.exp());
    if (weights.dense.defined()) result.addcmul_(weights.dense, gradient, -1);
    if (weights.index.defined())
      result.scatter_add_(1, weights.index, -gradient * weights.at_index);
    return {result.to(scores.scalar_type()), dense_gradient, {}, {}, {}};
  }
};

struct SplitLogSoftmax : torch::autograd::Function<SplitLogSoftmax> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& scores,
                            const Group* group) {
    const at::Tensor peak = local_peak(scores, at::toOpMathType(scores.scalar_type()));
    const auto all =
        group->all_gather(at::stack({peak, (scores - peak).exp_().sum(1, true)})).unbind(1);
    const Normalizer normalizer = merge(all[0], all[1]);
    at::Tensor result =
        (scores - normalizer.peak).sub_(normalizer.log_mass).to(scores.scalar_type());
    context->save_for_backward({result});
    // Groups are never freed.
    context->saved_data["group"] = std::bit_cast<int64_t>(group);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    refuse_second_derivative();
    const at::Tensor result = context->get_saved_variables()[0];
    const auto* group = std::bit_cast<const Group*>(context->saved_data["group"].toInt());
    const at::Tensor total = group->all_reduce(
        gradients[0].sum(1, true, at::toOpMathType(result.scalar_type())).contiguous(),
        ReduceOp::kSum);
    return {(gradients[0] - result.exp() * total).to(result.scalar_type()), {}};
  }
};

}  // namespace

at::Tensor split_cross_entropy(const at::Tensor& scores, const ClassWeights& weights,
                               const ClassShard& classes, const Group& group) {
  std::optional<at::Tensor> dense;
  if (weights.dense.defined()) dense = weights.dense;
  return SplitCrossEntropy::apply(scores, dense, weights, classes, &group);
}

at::Tensor split_log_softmax(const at::Tensor& scores, const Group& group) {
  return SplitLogSoftmax::apply(scores, &group);
}

}  // namespace shardwright
