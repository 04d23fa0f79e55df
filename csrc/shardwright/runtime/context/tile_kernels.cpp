#include "shardwright/runtime/context/tile_kernels.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include <cmath>

namespace shardwright {
namespace {

enum class TileKernel : uint8_t { kHostFlash, kFlash, kEfficient, kProducts };

// `torch.nn.attention.sdpa_kernel` is honoured as far as it rules kernels out.
TileKernel kernel_for(const QueryKeyValue& inputs, const Tile& tile, const Scoring& scoring) {
  if (scoring.cap) return TileKernel::kProducts;
  if (inputs.query.is_cpu())
    return at::globalContext().userEnabledFlashSDP() ? TileKernel::kHostFlash
                                                     : TileKernel::kProducts;
  const std::optional<FusedKernel> fused = fused_kernel_for(inputs, tile.mask.defined());
  if (!fused) return TileKernel::kProducts;
  return fused == FusedKernel::kFlash ? TileKernel::kFlash : TileKernel::kEfficient;
}

FusedKernel as_fused(TileKernel kernel) {
  return kernel == TileKernel::kFlash ? FusedKernel::kFlash : FusedKernel::kEfficient;
}

at::Tensor tokens_in(const at::Tensor& tensor, Range range) {
  return tensor.slice(2, range.begin, range.end);
}

QueryKeyValue within(const QueryKeyValue& all, const Tile& tile) {
  return {tokens_in(all.query, tile.queries), tokens_in(all.key, tile.keys),
          tokens_in(all.value, tile.keys)};
}

QueryKeyValue of_one_width(const QueryKeyValue& inputs) {
  const int64_t width = std::max(inputs.query.size(3), inputs.value.size(3));
  return {widened(inputs.query, width), widened(inputs.key, width), widened(inputs.value, width)};
}

std::optional<at::Tensor> as_bias(const Tile& tile, const at::Tensor& query) {
  if (!tile.mask.defined()) return std::nullopt;
  return at::full(tile.mask.sizes(), -INFINITY, query.options()).masked_fill_(tile.mask, 0);
}

ScoreOptions options_of(const Tile& tile, const at::Tensor& query, double scale) {
  return {scale, tile.is_causal, as_bias(tile, query).value_or(at::Tensor())};
}

// The portable kernel holds all of a tile's scores, so it takes large ones in pieces. Those with a
// mask are small already.
std::vector<Tile> pieces_of(const Tile& tile, TileKernel kernel) {
  constexpr int64_t kSide = 1024;
  if (kernel != TileKernel::kProducts || tile.mask.defined()) return {tile};
  const auto piece = [](Range range, int64_t first) {
    return Range{range.begin + first, std::min(range.begin + first + kSide, range.end)};
  };
  std::vector<Tile> pieces;
  for (int64_t row = 0; row < tile.queries.size(); row += kSide) {
    for (int64_t column = 0; column < (tile.is_causal ? row + 1 : tile.keys.size());
         column += kSide) {
      pieces.push_back(
          {piece(tile.queries, row), piece(tile.keys, column), tile.is_causal && row == column});
    }
  }
  return pieces;
}

// As (rows, KV heads, heads of each, tokens, ...), in full precision.
at::Tensor by_group(const at::Tensor& tensor, const QueryKeyValue& inputs) {
  return tensor.unflatten(1, {inputs.key.size(1), -1}).to(at::toOpMathType(tensor.scalar_type()));
}

at::Tensor scores_of(const QueryKeyValue& inputs, const Scoring& scoring) {
  at::Tensor scores =
      by_group(inputs.query, inputs).matmul(by_group(inputs.key, inputs).mT()).mul_(scoring.scale);
  return scoring.cap ? scores.div_(*scoring.cap).tanh_().mul_(*scoring.cap) : scores;
}

// Works in place.
at::Tensor with_hidden_scores(const at::Tensor& scores, const Tile& tile) {
  if (tile.mask.defined()) return scores.masked_fill_(~tile.mask.unsqueeze(1), -INFINITY);
  if (!tile.is_causal) return scores;
  const at::Tensor all = at::ones(scores.sizes().slice(3), scores.options().dtype(at::kBool));
  return scores.masked_fill_(all.triu_(1), -INFINITY);
}

Attended attended(const QueryKeyValue& inputs, const Tile& tile, const Scoring& scoring,
                  TileKernel kernel) {
  if (kernel == TileKernel::kProducts) {
    const at::Tensor scores = with_hidden_scores(scores_of(inputs, scoring), tile);
    const at::Tensor log_sum = scores.logsumexp(-1);
    const at::Tensor weights =
        scores.sub_(log_sum.masked_fill(log_sum.isneginf(), 0).unsqueeze(-1)).exp_();
    return {weights.matmul(by_group(inputs.value, inputs)).flatten(1, 2), log_sum.flatten(1, 2)};
  }
  Attended part;
  if (kernel == TileKernel::kHostFlash) {
    const auto [query, key, value] = of_one_width(inputs);
    std::tie(part.result, part.log_sum) = at::_scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0, tile.is_causal, as_bias(tile, query), scoring.scale);
  } else {
    part = fused_partial_attention(as_fused(kernel), inputs,
                                   options_of(tile, inputs.query, scoring.scale));
  }
  if (tile.mask.defined()) part.log_sum.masked_fill_(~tile.mask.any(3), -INFINITY);
  return {part.result.slice(3, 0, inputs.value.size(3)), part.log_sum};
}

QueryKeyValue gradients_by_products(const QueryKeyValue& inputs, const Tile& tile,
                                    const Scoring& scoring, const Attended& total,
                                    const at::Tensor& result_gradient) {
  const at::Tensor scores = scores_of(inputs, scoring);
  const at::Tensor slopes = scoring.cap ? 1 - (scores / *scoring.cap).square_() : at::Tensor();
  const at::Tensor weights =
      with_hidden_scores(scores, tile).sub_(by_group(total.log_sum, inputs).unsqueeze(-1)).exp_();
  const at::Tensor outer = by_group(result_gradient, inputs);
  const at::Tensor of_scores = outer.matmul(by_group(inputs.value, inputs).mT())
                                   .sub_((outer * by_group(total.result, inputs)).sum(-1, true))
                                   .mul_(weights)
                                   .mul_(scoring.scale);
  if (scoring.cap) of_scores.mul_(slopes);
  return {of_scores.matmul(by_group(inputs.key, inputs)).flatten(1, 2),
          of_scores.mT().matmul(by_group(inputs.query, inputs)).sum(2),
          weights.mT().matmul(outer).sum(2)};
}

QueryKeyValue gradients_of(const QueryKeyValue& inputs, const Tile& tile, const Scoring& scoring,
                           const Attended& total, const at::Tensor& result_gradient,
                           TileKernel kernel) {
  if (kernel == TileKernel::kProducts)
    return gradients_by_products(inputs, tile, scoring, total, result_gradient);
  if (kernel != TileKernel::kHostFlash)
    return fused_partial_gradients(as_fused(kernel), inputs,
                                   options_of(tile, inputs.query, scoring.scale), total,
                                   result_gradient);
  const auto [query, key, value] = of_one_width(inputs);
  const auto [of_query, of_key, of_value] =
      at::_scaled_dot_product_flash_attention_for_cpu_backward(
          widened(result_gradient, query.size(3)), query, key, value,
          widened(total.result, query.size(3)), total.log_sum, 0, tile.is_causal,
          as_bias(tile, query), scoring.scale);
  return {of_query.slice(3, 0, inputs.query.size(3)), of_key.slice(3, 0, inputs.key.size(3)),
          of_value.slice(3, 0, inputs.value.size(3))};
}

}  // namespace

void attend_to_tile(const QueryKeyValue& inputs, const Tile& tile, const Scoring& scoring,
                    const Attended& total) {
  const TileKernel kernel = kernel_for(inputs, tile, scoring);
  for (const Tile& piece : pieces_of(tile, kernel)) {
    const Attended part = attended(within(inputs, piece), piece, scoring, kernel);
    const at::Tensor log_sum = tokens_in(total.log_sum, piece.queries);
    const at::Tensor share =
        (part.log_sum - log_sum).sigmoid_().masked_fill_(part.log_sum.isneginf(), 0);
    tokens_in(total.result, piece.queries)
        .lerp_(part.result.to(total.result.scalar_type()), share.unsqueeze(-1));
    log_sum.copy_(at::logaddexp(log_sum, part.log_sum));
  }
}

void add_tile_gradients(const QueryKeyValue& inputs, const Tile& tile, const Scoring& scoring,
                        const Attended& total, const at::Tensor& result_gradient,
                        const QueryKeyValue& gradients) {
  const TileKernel kernel = kernel_for(inputs, tile, scoring);
  for (const Tile& piece : pieces_of(tile, kernel)) {
    const QueryKeyValue part = gradients_of(
        within(inputs, piece), piece, scoring,
        {tokens_in(total.result, piece.queries), tokens_in(total.log_sum, piece.queries)},
        tokens_in(result_gradient, piece.queries), kernel);
    const QueryKeyValue sums = within(gradients, piece);
    sums.query.add_(part.query);
    sums.key.add_(part.key);
    sums.value.add_(part.value);
  }
}

}  // namespace shardwright
