#pragma once

#include <functional>

#include "shardwright/runtime/tensor/impl.h"

// The exchanges around a scan or a convolution under cp; core/context/exchanges.h has the scheme.
// All are differentiable. In a capture they move nothing, and leave their marks in the graph.

namespace shardwright {

// Whether the ranks of cp split this dimension of the tensor.
bool has_split_tokens(const at::Tensor& tensor, size_t dim);

// A tensor whose first dimension has the rows.
struct HeadedTensor {
  at::Tensor tensor;
  int tokens = 0;
  // It has an entry for each head, or for each group of them. It is -1 if all heads share it.
  int heads = -1;
};

// Gives each rank of cp all tokens of some heads. The first tensor has an entry for each head.
std::vector<at::Tensor> deal_out_heads(const std::vector<HeadedTensor>& operands, int64_t groups);
// Returns an alias of a weight of which each rank will use only its own heads. Its gradient comes
// back as a pending sum, which joins the other weights' instead of being gathered.
at::Tensor shared_by_heads(const at::Tensor& weight);
// Gives each its own tokens of all heads again.
at::Tensor collect_heads(const HeadedTensor& result, int64_t groups);

// Returns the tensor with its tokens split over the ranks of cp alone, for `with_earlier_tokens`.
at::Tensor split_over_context(const at::Tensor& tensor, size_t dim);
// From a shard of that, as (tokens, rows, features), makes one that begins up to `reach` tokens
// earlier. Also returns its first token's place among all `length`.
std::pair<at::Tensor, int64_t> with_earlier_tokens(const at::Tensor& shard, const DeviceMesh& mesh,
                                                   int64_t length, int64_t reach);

// Returns an alias of a tracing tensor, which a node of one of the `exchange` names has made.
at::Tensor marked(const at::Tensor& tensor, std::string_view name, int tokens, int64_t reach);

}  // namespace shardwright
