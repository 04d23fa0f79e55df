// Attention with dropout, whose random numbers go by each score's place in the whole tensor.

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <cmath>

#include "shardwright/core/layout/footprint.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/kernels/attention_shards.h"
#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/kernels/random.h"

namespace shardwright {
namespace {

// Philox gives four numbers at a time, and a call can only start at the first.
constexpr int64_t kPhiloxNumbers = 4;
// Older kernels count a call's scores in 32 bits.
constexpr int64_t kMostScoresInCall = INT32_MAX;

at::Tensor as_additive(const at::Tensor& mask, at::ScalarType type) {
  if (mask.scalar_type() != at::kBool) return mask;
  return at::zeros_like(mask, type).masked_fill_(mask.logical_not(), -INFINITY);
}

// Adds hidden keys, so that each query's numbers begin where a call can start.
void pad_keys(QueryKeyValue& inputs, ScoreOptions& options) {
  const int64_t count = inputs.key.size(2);
  const int64_t missing = round_up(count, kPhiloxNumbers) - count;
  if (missing == 0) return;
  inputs.key = at::constant_pad_nd(inputs.key, {0, 0, 0, missing});
  inputs.value = at::constant_pad_nd(inputs.value, {0, 0, 0, missing});
  if (!options.bias.defined()) {
    if (options.is_causal && inputs.query.size(2) <= count) return;
    options.bias = at::zeros({1, 1, 1, 1}, inputs.query.options());
  }
  options.bias =
      at::constant_pad_nd(options.bias.expand({-1, -1, -1, count}), {0, missing}, -INFINITY);
}

// This rank's scores, as calls that each cover consecutive places of the whole tensor.
struct DropoutCalls {
  // Cuts along `dim` and those after it. `first` is the place of the first score, counted in
  // queries.
  at::Tensor attend(const QueryKeyValue& inputs, const at::Tensor& bias, int64_t dim,
                    int64_t first) const {
    const auto is_whole = [&](int64_t inner) { return inputs.query.size(inner) == shape[inner]; };
    const int64_t stride = element_count(std::span(shape).subspan(dim + 1, 2 - dim));
    const int64_t most = kMostScoresInCall / (stride * shape[3]);
    const bool is_rest_whole = dim == 2 || (most > 0 && is_whole(2) && (dim == 1 || is_whole(1)));
    // A causal mask needs all queries in one call.
    const int64_t step = dim == 2 && options.is_causal ? shape[2] : is_rest_whole ? most : 1;
    Shape sizes;
    Shape begins;
    for (const Footprint::Run& run : runs[dim]) {
      for (int64_t index = 0; index < run.size; index += step) {
        sizes.push_back(std::min(step, run.size - index));
        begins.push_back(first + (run.begin + index) * stride);
      }
    }
    // The gradient of a split is one concatenation, where each slice's would be a whole tensor.
    const auto split = [&](const at::Tensor& tensor, bool is_shared) {
      return is_shared || sizes.size() == 1 ? std::vector(sizes.size(), tensor)
                                            : tensor.split_with_sizes(sizes, dim);
    };
    const auto queries = split(inputs.query, false);
    const auto keys = split(inputs.key, dim == 2);
    const auto values = split(inputs.value, dim == 2);
    const auto biases = split(bias, !bias.defined() || bias.size(dim) == 1);
    std::vector<at::Tensor> results;
    for (size_t index = 0; index < sizes.size(); ++index) {
      const QueryKeyValue own{queries[index], keys[index], values[index]};
      results.push_back(is_rest_whole
                            ? fused_dropout_attention(
                                  own, {options.scale, options.is_causal, biases[index]}, dropout,
                                  {numbers.key, numbers.start + begins[index] * shape[3]})
                            : attend(own, biases[index], dim + 1, begins[index]));
    }
    return results.size() == 1 ? results[0] : at::cat(results, dim);
  }

  // Of all scores.
  Shape shape;
  Footprint::Patch runs;
  ScoreOptions options;
  double dropout = 0;
  CounterStream numbers;
};

}  // namespace

bool can_fuse_dropout(Invocation& call) {
  const QueryKeyValue inputs{call.operands[0].tensor, call.operands[1].tensor,
                             call.operands[2].tensor};
  const auto is_usual = [&](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.numel() > 0 && tensor.dtype() == inputs.query.dtype() &&
           tensor.size(0) == inputs.query.size(0);
  };
  // A capture records the operators of the unfused path, which draws as many keys.
  return Capture::current() == nullptr && !call.is_shape_only() &&
         call.argument("dropout_p").toDouble() < 1 && is_usual(inputs.query) &&
         is_usual(inputs.key) && is_usual(inputs.value) &&
         inputs.query.size(1) >= inputs.key.size(1) && inputs.key.size(1) == inputs.value.size(1) &&
         fused_kernel_for(inputs, true) && decide(call)->has_rule;
}

at::Tensor fused_dropout_kernel(Invocation& call, const Decision& decision) {
  const Layout& layout = *decision.outputs[0].layout;
  Shape shape = layout.shape();
  shape[3] = round_up(call.operands[1].tensor.size(2), kPhiloxNumbers);
  // Drawing is collective, so a rank without scores does it too.
  const CounterStream numbers = draw_stream(call, shape);
  std::vector<at::Tensor> shards;
  shards.reserve(call.operands.size());
  for (size_t index = 0; index < call.operands.size(); ++index)
    shards.push_back(local_operand(call, decision, index));
  const Footprint footprint = footprint_of(layout, call.mesh().coordinate());
  if (footprint.count == 0) return empty_attention(decision.outputs[0].local_sizes, shards);

  QueryKeyValue inputs{shards[0], shards[1], shards[2]};
  if (const int64_t repeats = inputs.query.size(1) / inputs.key.size(1); repeats > 1) {
    inputs.key = inputs.key.repeat_interleave(repeats, 1);
    inputs.value = inputs.value.repeat_interleave(repeats, 1);
  }
  ScoreOptions options{call.argument("scale").toOptional<double>().value_or(
                           1 / std::sqrt(static_cast<double>(inputs.query.size(3)))),
                       call.argument("is_causal").toBool()};
  if (shards.size() > 3) {
    const at::ScalarType type = inputs.query.scalar_type();
    options.bias = as_additive(shards[3], type).to(type);
    while (options.bias.dim() < 4) options.bias = options.bias.unsqueeze(0);
  }
  pad_keys(inputs, options);
  return DropoutCalls{shape, footprint.patches[0], options, call.argument("dropout_p").toDouble(),
                      numbers}
      .attend(inputs, options.bias, 0, 0);
}

at::Tensor unfused_dropout_attention(Invocation& call) {
  const at::Tensor& query = call.operands[0].tensor;
  std::optional<at::Tensor> mask = call.argument("attn_mask").toOptional<at::Tensor>();
  if (mask) mask = as_additive(*mask, query.scalar_type());
  return std::get<0>(at::_scaled_dot_product_attention_math(
      query, call.operands[1].tensor, call.operands[2].tensor, mask,
      call.argument("dropout_p").toDouble(), call.argument("is_causal").toBool(), std::nullopt,
      call.argument("scale").toOptional<double>(), call.argument("enable_gqa").toBool()));
}

}  // namespace shardwright
