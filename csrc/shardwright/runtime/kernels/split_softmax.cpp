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

// Takes each rank's peak, and its sum of exp(score - peak), stacked by rank.
Normalizer merge(const at::Tensor& peaks, const at::Tensor& masses) {
  const at::Tensor peak = peaks.amax(0);
  return {peak, (masses * (peaks - peak).exp_()).sum(0).log_()};
}

// Each rank's message ends with its first class and its lane sums. See softmax_lanes.h.
at::Tensor mass_as_in_one_process(const LocalStatistics& own, const at::Tensor& messages,
                                  const ClassShard& classes, const Group& group) {
  const at::Tensor peaks = messages.narrow(2, 0, 1);
  const at::Tensor peak = peaks.amax(0);
  const at::Tensor is_before = messages.narrow(2, -kLaneCount - 1, 1) < classes.first;
  const at::Tensor carried =
      (messages.narrow(2, -kLaneCount, kLaneCount) * (peaks - peak).exp_() * is_before).sum(0);
  return group.all_reduce(own.continue_lanes(peak, carried.contiguous()), ReduceOp::kSum);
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

    LocalStatistics own{peak, terms.sum(1, true), weight, weighted};
    if (scores.size(2) == 1 && follows_cpu_lanes(scores, classes)) {
      own.lanes = peak.new_zeros({peak.size(0), kLaneCount, 1});
      add_to_lanes(own.lanes, terms.squeeze(2), classes.first, cpu_lane_count());
      own.continue_lanes = [&](const at::Tensor& whole_peak, const at::Tensor& carried) {
        const at::Tensor lanes = carried.clone();
        add_to_lanes(lanes, terms.mul_((peak - whole_peak).exp_()).squeeze(2), classes.first,
                     cpu_lane_count());
        return (lanes - carried).sum(1, true);
      };
    }
    const auto [loss, whole_weight, normalizer] = join_statistics(own, classes, *group);
    context->save_for_backward({scores, dense.value_or(at::Tensor()), weights.index,
                                weights.at_index, normalizer.peak, normalizer.log_mass,
                                whole_weight});
    return loss.to(scores.scalar_type());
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
    const auto* group = std::bit_cast<const Group*>(context->saved_data["group"].toInt());
    return {log_softmax_gradient(gradients[0], context->get_saved_variables()[0], 1, *group), {}};
  }
};

}  // namespace

at::Tensor local_peak(const at::Tensor& scores, at::ScalarType type) {
  const double lowest = type == at::kDouble ? std::numeric_limits<double>::lowest()
                                            : std::numeric_limits<float>::lowest();
  if (scores.size(1) == 0) {
    return at::full({scores.size(0), 1, scores.size(2)}, lowest, scores.options().dtype(type));
  }
  return scores.amax(1, true).to(type).clamp_min_(lowest);
}

void refuse_second_derivative() {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "a softmax over split classes has no second derivative; redistribute the logits so "
              "that their classes are whole");
}

bool follows_cpu_lanes(const at::Tensor& scores, const ClassShard& classes) {
  return scores.is_cpu() && scores.scalar_type() == at::kFloat &&
         classes.count >= kFewestClassesForLanes;
}

JoinedStatistics join_statistics(const LocalStatistics& own, const ClassShard& classes,
                                 const Group& group) {
  std::vector<at::Tensor> parts{own.peak, own.mass, own.weight, own.weighted};
  if (own.lanes.defined())
    parts.insert(parts.end(), {at::full_like(own.peak, classes.first), own.lanes});
  const at::Tensor message = at::cat(parts, 1).contiguous();
  const at::Tensor messages = group.size() > 1 ? group.all_gather(message) : message.unsqueeze(0);
  const auto all = messages.narrow(2, 0, kLossStatisticCount).split(1, 2);
  Normalizer normalizer = merge(all[0], all[1]);
  if (own.lanes.defined())
    normalizer.log_mass = mass_as_in_one_process(own, messages, classes, group).log();
  const at::Tensor gap = (normalizer.peak - all[0]) + normalizer.log_mass;
  return {(at::where(all[2] != 0, all[2] * gap, 0) - all[3]).sum(0), all[2].sum(0), normalizer};
}

at::Tensor log_softmax_gradient(const at::Tensor& gradient, const at::Tensor& result, int64_t dim,
                                const Group& group) {
  at::Tensor total = gradient.sum(dim, true, at::toOpMathType(result.scalar_type()));
  if (group.size() > 1) {
    refuse_second_derivative();
    total = group.all_reduce(total.contiguous(), ReduceOp::kSum);
  }
  return (gradient - result.exp() * total).to(result.scalar_type());
}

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
