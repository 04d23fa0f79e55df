#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "shardwright/runtime/kernels/counter_random.h"

// PyTorch's fused attention kernels for accelerators, for what scaled_dot_product_attention cannot
// ask of them. Tensors are plain, and (rows, heads, tokens, features). Keys and values may have
// fewer heads.

namespace shardwright {

struct QueryKeyValue {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

struct Attended {
  at::Tensor result;
  // Of each query's scores, as (rows, heads, tokens). It is minus infinity if the query saw no key.
  at::Tensor log_sum;
};

// Flash attention is the faster one, but takes no bias, and only half precision.
enum class FusedKernel : uint8_t { kFlash, kEfficient };

// Nothing if the device has none for such inputs, or `torch.nn.attention.sdpa_kernel` rules it out.
// It goes by their dtype and widths alone, so all ranks get the same answer.
std::optional<FusedKernel> fused_kernel_for(const QueryKeyValue& inputs, bool needs_efficient);

// Fused kernels want one width for all, and a multiple of eight. Zeros change no product.
at::Tensor widened(const at::Tensor& tensor, int64_t width);
// What autocast would make of them. Rotary embeddings leave queries in fp32 beside values in bf16.
at::ScalarType autocast_type_of(const at::Tensor& tensor);
QueryKeyValue autocast_inputs(const QueryKeyValue& inputs);

// Consecutive documents of one row, each causal.
struct DocumentBounds {
  // Where each begins, and where the last ends, as 32-bit integers on the device.
  at::Tensor offsets;
  int64_t longest = 0;
  // How many tokens a token sees at most, with itself.
  std::optional<int64_t> window;
};

// One call for all documents. It is differentiable.
at::Tensor fused_document_attention(FusedKernel kernel, const QueryKeyValue& inputs,
                                    const DocumentBounds& documents, double scale);

struct ScoreOptions {
  double scale = 1;
  bool is_causal = false;
  // Added to the scores, to which it broadcasts. It may be undefined.
  at::Tensor bias;
};

// Score i, counted row-major, is dropped by number `numbers.start + i` of the device's Philox
// sequence. The number of keys and `start` are multiples of four. It is differentiable.
at::Tensor fused_dropout_attention(const QueryKeyValue& inputs, const ScoreOptions& options,
                                   double dropout, CounterStream numbers);

// The two passes apart, for queries that have further keys elsewhere. `total` is of all keys.
Attended fused_partial_attention(FusedKernel kernel, const QueryKeyValue& inputs,
                                 const ScoreOptions& options);
QueryKeyValue fused_partial_gradients(FusedKernel kernel, const QueryKeyValue& inputs,
                                      const ScoreOptions& options, const Attended& total,
                                      const at::Tensor& result_gradient);

}  // namespace shardwright
