#include "shardwright/runtime/head/fused_losses.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shardwright/runtime/head/deferred_scores.h"
#include "shardwright/runtime/head/score_node.h"
#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/kernels/softmax_lanes.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {
namespace {

// This rank's rows of a deferred tensor. What it gives for them has the shape (rows, 1, 1).
class ScoreRows {
 public:
  ScoreRows(const at::Tensor& tensor, int64_t dim)
      : tensor_(tensor),
        dim_(dim),
        scores_(DeferredScores::behind(tensor, dim)),
        head_(*scores_->head),
        operands_(head_.operands()),
        mesh_(distributed_impl(tensor)->mesh()),
        rows_(scores_->head_rows_of(tensor, dim).flatten()),
        type_(at::toOpMathType(tensor.scalar_type())) {
    scores_->head->has_fused_loss = true;
  }

  const Group& group() const { return mesh_.group_along(head_.classes.parts); }

  // The sums of weight * (score - peak), and of the weights, at the indices.
  std::pair<at::Tensor, at::Tensor> weigh(const ClassWeights& weights,
                                          const at::Tensor& peak) const {
    if (!weights.index.defined()) return {at::zeros_like(peak), at::zeros_like(peak)};
    const at::Tensor at_index = column(weights.at_index);
    const at::Tensor picked =
        HeadTiles::pick(operands_, scores_->transform, rows_, weights.index.flatten(), head_peak_);
    // A score of -inf at a class that does not count must not turn into NaN.
    return {at::where(at_index != 0, (column(picked) - peak) * at_index, 0), at_index};
  }

  // With `matches_softmax` the mass is rounded as PyTorch's softmax would round it.
  JoinedStatistics join(const ClassWeights& weights, bool matches_softmax) {
    const ClassShard shard{head_.own_classes.begin, head_.classes.extent};
    const bool is_last = dim_ == tensor_.dim() - 1;
    const bool has_lanes = matches_softmax && follows_cpu_lanes(tensor_, shard);
    // Rounding the logits to 16 bits has already moved the sum by far more.
    const bool is_exact = has_lanes && operands_.hidden.scalar_type() == at::kFloat;
    // Along any other dimension, PyTorch adds all terms in one run.
    const int64_t lane_count = is_last ? cpu_lane_count() : 1;
    const RowStatistics all =
        head_.gradients->tiles.statistics(operands_, scores_->transform, shard.first,
                                          is_exact ? lane_count : 0, weights.dense.defined());
    head_peak_ = all.peak;
    LocalStatistics own{.peak = own_rows(all.peak), .mass = own_rows(all.mass)};
    std::tie(own.weighted, own.weight) = weigh(weights, own.peak);
    if (weights.dense.defined()) {
      own.weight = own.weight + column(weights.dense) * head_.own_classes.size();
      own.weighted += column(weights.dense) * own_rows(all.sum);
    }
    if (has_lanes && is_last && head_.classes.is_split()) {
      own.lanes = all.lanes.defined() ? all.lanes.index_select(0, rows_)
                                      : own.peak.new_zeros({rows_.size(0), kLaneCount, 1});
      own.continue_lanes = [&](const at::Tensor& peak, const at::Tensor& carried) {
        if (!all.lanes.defined() || shard.first == 0) return own.mass * (own.peak - peak).exp_();
        const at::Tensor lanes = at::zeros_like(all.lanes).index_copy_(0, rows_, carried);
        head_.gradients->tiles.continue_lanes(operands_, scores_->transform, shard.first,
                                              all.peak.index_copy(0, rows_, peak.squeeze(2)),
                                              lanes);
        return (lanes.index_select(0, rows_) - carried).sum(1, true);
      };
    }
    return join_statistics(own, shard, group());
  }

  // Gives values that are `softmax_weight * logsumexp - sum(weights * scores)` their gradient.
  at::Tensor differentiable(const at::Tensor& values, const ClassWeights& weights,
                            const at::Tensor& softmax_weight, const Normalizer& normalizer) const {
    const auto flat = [](const at::Tensor& own) { return own.defined() ? own.flatten() : own; };
    return with_score_gradient(
        values.to(tensor_.scalar_type()), tensor_,
        {.gradients = head_.gradients,
         .transform = scores_->transform,
         .head_row_count = operands_.hidden.size(0),
         .head_peak = head_peak_,
         .dim = dim_,
         .rows = rows_,
         .are_normalized = scores_->peak.defined(),
         .weights = {flat(weights.dense), flat(weights.index), flat(weights.at_index)},
         .softmax_weight = flat(softmax_weight),
         .normalizer = {flat(normalizer.peak), flat(normalizer.log_mass)}});
  }

  // This rank's term of -sum(weights * scores). `whole_weight` sums the weights of all ranks.
  at::Tensor weighted_scores(const ClassWeights& weights, const at::Tensor& whole_weight) {
    if (!scores_->peak.defined())
      return -weigh(weights, at::zeros_like(column(whole_weight))).first;
    head_peak_ = scores_->own_peak;
    const auto [weighted, weight] = weigh(weights, own_rows(scores_->peak));
    return at::where(weight != 0, weight * own_rows(scores_->log_mass), 0) - weighted;
  }

  at::Tensor picked(const ClassWeights& weights, const at::Tensor& whole_weight) {
    const at::Tensor values = weighted_scores(weights, whole_weight);
    if (!scores_->peak.defined()) return differentiable(values, weights, {}, {});
    return differentiable(values, weights, whole_weight,
                          {own_rows(scores_->peak), own_rows(scores_->log_mass)});
  }

  // Makes a distributed tensor of one value for each row, which are terms if `are_terms`.
  at::Tensor distributed(const at::Tensor& values, bool are_terms) const {
    const LayoutRef layout = row_layout();
    return from_local(values.reshape(layout->local_shape(mesh_.coordinate())), mesh_,
                      are_terms && head_.classes.is_split()
                          ? layout->with_pending({{ReduceOp::kSum, head_.classes.parts}})
                          : layout);
  }

  at::Tensor gather(const at::Tensor& index) {
    check_indices(read_shard(index, mesh_, Layout::replicated(index.sizes())), head_.classes.extent,
                  std::nullopt, "index");
    const at::Tensor classes = read_shard(index, mesh_, row_layout()).flatten();
    const Range held = head_.own_classes;
    const at::Tensor is_own = (classes >= held.begin) & (classes < held.end);
    const at::Tensor at_index = -is_own.to(type_);
    return distributed(
        picked({{}, (classes - held.begin) * is_own, at_index}, at::full_like(at_index, -1)), true);
  }

  at::Tensor logsumexp() {
    const Normalizer normalizer = join({}, false).normalizer;
    return distributed(differentiable(normalizer.peak + normalizer.log_mass, {},
                                      at::ones_like(normalizer.peak), normalizer),
                       false);
  }

  at::Tensor log_softmax() {
    const Normalizer normalizer = join({}, true).normalizer;
    const Shape sizes = row_layout()->local_shape(mesh_.coordinate());
    const at::ScalarType type = tensor_.scalar_type();
    const auto make = [&] {
      at::Tensor result = DeferredScores::derive(
          tensor_, type, contiguous_strides(tensor_.sizes().vec()),
          [peak = normalizer.peak.view(sizes), log_mass = normalizer.log_mass.view(sizes),
           type](const at::Tensor& shard) { return (shard - peak).sub_(log_mass).to(type); });
      DeferredScores& own = *DeferredScores::of(result);
      own.own_peak = head_peak_;
      own.peak = head_peak_.index_copy(0, rows_, normalizer.peak.squeeze(2));
      own.log_mass = head_peak_.index_copy(0, rows_, normalizer.log_mass.squeeze(2));
      return result;
    };
    return with_log_softmax_gradient(tensor_, make, group());
  }

 private:
  at::Tensor column(const at::Tensor& values) const {
    return values.reshape({rows_.size(0), 1, 1}).to(type_);
  }
  at::Tensor own_rows(const at::Tensor& all) const { return column(all.index_select(0, rows_)); }

  // The tensor's layout with one class.
  LayoutRef row_layout() const {
    std::vector<DimLayout> dims = layout_of(tensor_)->dims();
    dims[dim_] = {whole_factor(1)};
    return Layout::make(std::move(dims));
  }

  at::Tensor tensor_;
  int64_t dim_;
  std::shared_ptr<DeferredScores> scores_;
  const HeadCall& head_;
  HeadTiles::Operands operands_;
  const DeviceMesh& mesh_;
  at::Tensor rows_;
  at::ScalarType type_;
  at::Tensor head_peak_;
};

bool is_one_index_for_each_row(const at::Tensor& index, const at::Tensor& scores, int64_t dim) {
  Shape sizes = scores.sizes().vec();
  sizes[dim] = 1;
  return index.sizes() == at::IntArrayRef(sizes) && index.scalar_type() == at::kLong &&
         index.device() == scores.device();
}

}  // namespace

bool can_fuse_class_loss(const at::Tensor& scores, int64_t dim, bool takes_logits) {
  const std::shared_ptr<DeferredScores> deferred = DeferredScores::behind(scores, dim);
  return deferred && deferred->peak.defined() != takes_logits;
}

at::Tensor fused_class_loss(const at::Tensor& scores, int64_t dim, const ClassWeights& weights,
                            const at::Tensor& whole_weight) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  ScoreRows rows(scores, dim);
  if (DeferredScores::of(scores)->peak.defined()) return rows.picked(weights, whole_weight);
  const JoinedStatistics joined = rows.join(weights, true);
  return rows.differentiable(joined.loss, weights, joined.weight, joined.normalizer);
}

bool run_fused(Invocation& call) {
  at::Tensor scores = call.operands[0].tensor;
  if (DeferredScores::of(scores) == nullptr || call.is_shape_only() || !call.has_one_mesh())
    return false;
  const c10::IValue& given = call.argument("dim");
  const Shape dims = given.isInt() ? Shape{given.toInt()} : given.toIntVector();
  const int64_t dim = DeferredScores::class_dim_of(scores);
  if (dim < 0 || dims.size() != 1 || at::maybe_wrap_dim(dims[0], scores.dim()) != dim) return false;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (call.info.name == "aten::gather") {
    const at::Tensor index = call.operands[1].tensor;
    if (!is_one_index_for_each_row(index, scores, dim) || call.argument("sparse_grad").toBool())
      return false;
    call.set_results(ScoreRows(scores, dim).gather(index));
    return true;
  }
  if (DeferredScores::of(scores)->peak.defined()) return false;
  if (call.info.name == "aten::logsumexp") {
    const at::Tensor result = ScoreRows(scores, dim).logsumexp();
    call.set_results(call.argument("keepdim").toBool() ? result : result.squeeze(dim));
    return true;
  }
  if (dim != scores.dim() - 1) return false;
  if (const auto type = call.argument("dtype").toOptional<at::ScalarType>())
    scores = scores.to(*type);
  if (!DeferredScores::behind(scores, dim)) return false;
  call.set_results(ScoreRows(scores, dim).log_softmax());
  return true;
}

}  // namespace shardwright
