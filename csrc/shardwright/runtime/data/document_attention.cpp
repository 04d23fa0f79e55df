#include "shardwright/runtime/data/document_attention.h"

#include <ATen/Functions.h>

namespace shardwright {

at::Tensor attend_within_documents(const at::Tensor& query, const at::Tensor& key,
                                   const at::Tensor& value, const PackedDocuments& documents,
                                   double dropout, std::optional<double> scale) {
  // The gradient of a split is one concatenation, where that of each slice would be a whole tensor.
  const auto split = [&](const at::Tensor& tensor) {
    return tensor.transpose(1, 2).flatten(0, 1).unsqueeze(0).split_with_sizes(documents.lengths, 1);
  };
  const auto queries = split(query);
  const auto keys = split(key);
  const auto values = split(value);
  std::vector<at::Tensor> outputs;
  outputs.reserve(queries.size());
  for (size_t index = 0; index < queries.size(); ++index) {
    const std::optional<at::Tensor>& mask = documents.masks.at(index);
    outputs.push_back(at::scaled_dot_product_attention(queries[index].transpose(1, 2),
                                                       keys[index].transpose(1, 2),
                                                       values[index].transpose(1, 2), mask, dropout,
                                                       !mask, scale, key.size(1) != query.size(1))
                          .transpose(1, 2));
  }
  return at::cat(outputs, 1).squeeze(0).unflatten(0, {query.size(0), query.size(2)});
}

}  // namespace shardwright
