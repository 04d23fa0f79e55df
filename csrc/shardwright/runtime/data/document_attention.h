#pragma once

#include <optional>
#include <vector>

#include "shardwright/runtime/kernels/fused_attention.h"

namespace shardwright {

// The documents of some rows, back to back. None crosses the end of a row.
class PackedDocuments {
 public:
  // `masks` are for the CPU, with none for a document that is plainly causal. An accelerator takes
  // none, but may have a sliding `window`.
  PackedDocuments(Shape lengths, std::vector<std::optional<at::Tensor>> masks,
                  std::optional<int64_t> window, c10::Device device);

  // Attends within each document, at a cost of the sum of their squared lengths, and returns (rows,
  // tokens, heads, features). On an accelerator it is one call, or nothing if no fused kernel
  // suits.
  std::optional<at::Tensor> attend(const QueryKeyValue& inputs, double dropout,
                                   std::optional<double> scale) const;

 private:
  at::Tensor attend_one_by_one(const QueryKeyValue& row, double dropout,
                               std::optional<double> scale) const;
  std::optional<at::Tensor> attend_at_once(const QueryKeyValue& row, double scale) const;

  Shape lengths_;
  std::vector<std::optional<at::Tensor>> masks_;
  DocumentBounds bounds_;
};

}  // namespace shardwright
