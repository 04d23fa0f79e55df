#include "shardwright/runtime/head/head_tiles.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "shardwright/core/loss/tile_sizes.h"
#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/head/tile_kernels.h"
#include "shardwright/runtime/kernels/softmax_lanes.h"
#include "shardwright/runtime/kernels/split_softmax.h"

namespace shardwright {
namespace {

at::Tensor added(const at::Tensor& first, const at::Tensor& second) {
  if (!first.defined() || !second.defined()) return first.defined() ? first : second;
  return first + second;
}

}  // namespace

void ScoreGradient::add(const ScoreGradient& other) {
  if (other.peak.defined()) peak = other.peak;
  for_mass = added(for_mass, other.for_mass);
  for_all = added(for_all, other.for_all);
  entry_rows = at::cat({entry_rows, other.entry_rows});
  entry_classes = at::cat({entry_classes, other.entry_classes});
  entries = at::cat({entries, other.entries});
}

HeadTiles::HeadTiles(const Operands& operands, int64_t most_rows, bool parks, TileCompiler compiler)
    : class_count_(operands.weights.weight.size(0)), compiler_(std::move(compiler)) {
  const HeadSizes sizes{operands.hidden.size(0), operands.hidden.size(1), class_count_};
  width_ = sizes.tile_width(operands.hidden.is_cpu(), most_rows);
  parked_rows_ = parks ? sizes.parked_rows() : 0;
}

std::vector<Range> HeadTiles::tiles() const {
  std::vector<Range> all;
  for (int64_t begin = 0; begin < class_count_; begin += width_)
    all.push_back({begin, std::min(begin + width_, class_count_)});
  return all;
}

at::Tensor HeadTiles::logits_of(const Operands& operands, Range tile) const {
  const at::Tensor& hidden = operands.hidden;
  const at::Tensor weight = operands.weights.weight.slice(0, tile.begin, tile.end).t();
  const at::Tensor& bias = operands.weights.bias;
  const auto multiply = [&](at::Tensor result, int64_t first_row) {
    const at::Tensor rows = hidden.slice(0, first_row);
    return bias.defined() ? at::addmm_out(result, bias.slice(0, tile.begin, tile.end), rows, weight)
                          : at::mm_out(result, rows, weight);
  };
  const auto new_tile = [&] { return at::empty({hidden.size(0), tile.size()}, hidden.options()); };
  if (!parking_.defined()) return multiply(new_tile(), 0);
  at::Tensor parked = parking_.as_strided({parked_rows_, tile.size()}, {tile.size(), 1},
                                          tile.begin * parking_.size(1));
  if (parked_rows_ == hidden.size(0)) return is_parked_ ? parked : multiply(parked, 0);
  at::Tensor logits = new_tile();
  const at::Tensor first = logits.slice(0, 0, parked_rows_);
  const int64_t computed = is_parked_ ? parked_rows_ : 0;
  multiply(logits.slice(0, computed), computed);
  is_parked_ ? first.copy_(parked) : parked.copy_(first);
  return logits;
}

std::vector<at::Tensor> HeadTiles::run(const std::string& name, const ScoreTransform& transform,
                                       const TileFunction& function,
                                       const std::vector<at::Tensor>& tensors) const {
  // A CPU's own loops are as fast as compiled ones, unless a transform adds passes.
  const bool gains = !tensors[0].is_cpu() || !transform.only_widens();
  return compiler_ && gains && tensors[0].numel() > 0
             ? compiler_(name + transform.key(), function, tensors)
             : function(tensors);
}

RowStatistics HeadTiles::statistics(const Operands& operands, const ScoreTransform& transform,
                                    int64_t first_class, int64_t lane_count, bool wants_sum) {
  for (const Known& known : known_) {
    if (known.transform == transform && known.lane_count == lane_count &&
        (known.statistics.sum.defined() || !wants_sum)) {
      return known.statistics;
    }
  }
  if (known_.empty() && parked_rows_ > 0) {
    // The first loss may be a metric, and the backward pass writes here.
    const c10::InferenceMode ordinary(false);
    parking_ = new_buffer(operands.weights.weight.sizes(), operands.hidden.options());
  }
  const at::Tensor none = operands.hidden.slice(1, 0, 0);
  const at::ScalarType type = transform.type_to_compute_in(none.scalar_type());
  RowStatistics own{.peak = local_peak(none.unsqueeze(2), type).squeeze(2)};
  own.mass = at::zeros_like(own.peak);
  if (lane_count > 0) own.lanes = own.peak.new_zeros({none.size(0), kLaneCount, 1});
  if (wants_sum) own.sum = at::zeros_like(own.peak);

  // Takes a tile, the peak and the mass so far, and gives the next two and the terms, or their sum.
  const TileFunction add_tile = [&](const std::vector<at::Tensor>& given) {
    const at::Tensor scores = transform.apply(given[0]);
    const at::Tensor peak = row_peaks(scores, given[1]);
    const at::Tensor terms = exponentials(scores, peak, {});
    const at::Tensor scale = (given[1] - peak).exp_();
    return lane_count > 0 ? std::vector{peak, scale, terms}
                          : std::vector{peak, given[2] * scale + terms.sum(1, true)};
  };
  for (const Range tile : tiles()) {
    const at::Tensor logits = logits_of(operands, tile);
    const std::vector given{logits, own.peak, own.mass};
    const std::vector<at::Tensor> next =
        lane_count > 0 ? add_tile(given) : run("statistics", transform, add_tile, given);
    own.peak = next[0];
    if (lane_count > 0) {
      add_to_lanes(own.lanes.mul_(next[1].unsqueeze(2)), next[2], first_class + tile.begin,
                   lane_count);
    } else {
      own.mass = next[1];
    }
    if (wants_sum) own.sum += transform.apply(logits).sum(1, true, type);
  }
  is_parked_ = true;
  if (lane_count > 0) own.mass = own.lanes.sum(1);
  if (wants_sum) own.sum -= own.peak * class_count_;
  return known_.emplace_back(transform, lane_count, own).statistics;
}

void HeadTiles::continue_lanes(const Operands& operands, const ScoreTransform& transform,
                               int64_t first_class, const at::Tensor& peak,
                               const at::Tensor& lanes) {
  for (const Range tile : tiles()) {
    add_to_lanes(lanes, exponentials(transform.apply(logits_of(operands, tile)), peak, {}),
                 first_class + tile.begin, cpu_lane_count());
  }
}

at::Tensor HeadTiles::pick(const Operands& operands, const ScoreTransform& transform,
                           const at::Tensor& rows, const at::Tensor& classes,
                           const at::Tensor& peak) {
  const at::ScalarType type = operands.hidden.scalar_type();
  const at::ScalarType wide = at::toOpMathType(type);
  const HeadWeights& weights = operands.weights;
  at::Tensor terms = operands.hidden.index_select(0, rows).to(wide) *
                     weights.weight.index_select(0, classes).to(wide);
  if (weights.bias.defined())
    terms = at::cat({terms, weights.bias.index_select(0, classes).unsqueeze(1).to(wide)}, 1);
  const at::Tensor logits = terms.sum(1);
  const auto score_of = [&](const at::Tensor& own) { return transform.apply(own.to(type)); };
  if (!peak.defined()) return score_of(logits);
  // A tile's product adds in another order. Where this may be the row's peak it must be just that,
  // or a confident token's loss would be all rounding, and even negative.
  const double epsilon = wide == at::kDouble ? std::numeric_limits<double>::epsilon()
                                             : std::numeric_limits<float>::epsilon();
  const at::Tensor doubt = terms.abs().sum(1) * (4 * epsilon);
  const at::Tensor own_peak = peak.flatten().index_select(0, rows);
  const at::Tensor most = at::maximum(score_of(logits - doubt), score_of(logits + doubt));
  return at::where(most >= own_peak, own_peak, score_of(logits));
}

at::Tensor HeadTiles::gradient_of(const at::Tensor& logits, Range tile,
                                  const ScoreGradient& gradient) const {
  const at::Tensor columns = gradient.entry_classes - tile.begin;
  const at::Tensor is_outside = (columns < 0) | (columns >= tile.size());
  std::vector given{logits, gradient.entry_rows * tile.size() + columns.masked_fill(is_outside, 0),
                    gradient.entries.masked_fill(is_outside, 0)};
  for (const at::Tensor& part : {gradient.peak, gradient.for_mass, gradient.for_all}) {
    if (part.defined()) given.push_back(part);
  }
  // The entries join before the cast, since a label's term nearly cancels its probability.
  const TileFunction differentiate = [&](const std::vector<at::Tensor>& own) {
    return std::vector{gradient.transform.gradient(own[0], [&](const at::Tensor& scores) {
      at::Tensor result = own.size() > 3 ? exponentials(scores, own[3], own[4])
                                         : at::zeros_like(scores, own[2].scalar_type());
      if (own.size() > 5) result += own[5];
      result.view(-1).index_add_(0, own[1], own[2]);
      return result;
    })};
  };
  return run("gradient", gradient.transform, differentiate, given)[0];
}

std::array<at::Tensor, 3> HeadTiles::backward(const Operands& operands,
                                              const std::vector<ScoreGradient>& gradients,
                                              std::array<bool, 3> is_wanted) {
  const at::Tensor& hidden = operands.hidden;
  const at::Tensor& weight = operands.weights.weight;
  const at::ScalarType wide = at::toOpMathType(hidden.scalar_type());
  at::Tensor of_hidden = is_wanted[0] ? hidden.new_zeros(hidden.sizes(), wide) : at::Tensor();
  at::Tensor of_weight = is_wanted[1] ? parking_ : at::Tensor();
  if (is_wanted[1] && !of_weight.defined())
    of_weight = new_buffer(weight.sizes(), hidden.options());
  const at::Tensor of_bias = is_wanted[2] ? hidden.new_empty({class_count_}) : at::Tensor();
  for (const Range tile : tiles()) {
    const at::Tensor logits = logits_of(operands, tile);
    at::Tensor sum;
    for (const ScoreGradient& gradient : gradients)
      sum = added(sum, gradient_of(logits, tile, gradient));
    const at::Tensor part = weight.slice(0, tile.begin, tile.end);
    if (is_wanted[0])
      wide == sum.scalar_type() ? of_hidden.addmm_(sum, part) : of_hidden.add_(sum.mm(part));
    if (is_wanted[2]) of_bias.slice(0, tile.begin, tile.end).copy_(sum.sum(0));
    if (!is_wanted[1]) continue;
    at::Tensor place = of_weight.slice(0, tile.begin, tile.end);
    at::mm_out(place, sum.t(), hidden);
  }
  forget_parked();
  return {is_wanted[0] ? of_hidden.to(hidden.scalar_type()) : of_hidden, of_weight, of_bias};
}

}  // namespace shardwright
