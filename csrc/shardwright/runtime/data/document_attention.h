#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace shardwright {

// The documents of some rows, back to back. None crosses the end of a row.
struct PackedDocuments {
  std::vector<int64_t> lengths;
  // For each, none if it is plainly causal.
  std::vector<std::optional<at::Tensor>> masks;
};

// Attention within each document, at the sum of their squares. It takes (rows, heads, tokens,
// features), where keys and values may have fewer heads, and gives (rows, tokens, heads, features).
at::Tensor attend_within_documents(const at::Tensor& query, const at::Tensor& key,
                                   const at::Tensor& value, const PackedDocuments& documents,
                                   double dropout, std::optional<double> scale);

}  // namespace shardwright
