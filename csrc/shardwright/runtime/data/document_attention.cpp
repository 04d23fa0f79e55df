#include "shardwright/runtime/data/document_attention.h"

#include <ATen/Functions.h>

#include <cmath>

#include "shardwright/runtime/kernels/attention_shards.h"

namespace shardwright {

PackedDocuments::PackedDocuments(Shape lengths, std::vector<std::optional<at::Tensor>> masks,
                                 std::optional<int64_t> window, c10::Device device)
    : lengths_(std::move(lengths)), masks_(std::move(masks)) {
  if (device.is_cpu()) return;
  const at::Tensor offsets = at::constant_pad_nd(at::tensor(lengths_), {1, 0}).cumsum(0, at::kInt);
  // Flash attention takes a longest of 1 for decoding, and then lays its results out otherwise.
  const int64_t longest = std::max<int64_t>(std::ranges::max(lengths_), 2);
  bounds_ = {offsets.to(device, at::kInt, /*non_blocking=*/true), longest, window};
}

at::Tensor PackedDocuments::attend_one_by_one(const QueryKeyValue& row, double dropout,
                                              std::optional<double> scale) const {
  // The gradient of a split is one concatenation, where that of each slice would be a whole tensor.
  const auto queries = row.query.split_with_sizes(lengths_, 1);
  const auto keys = row.key.split_with_sizes(lengths_, 1);
  const auto values = row.value.split_with_sizes(lengths_, 1);
  std::vector<at::Tensor> outputs;
  outputs.reserve(queries.size());
  for (size_t index = 0; index < queries.size(); ++index) {
    const std::optional<at::Tensor>& mask = masks_.at(index);
    outputs.push_back(at::scaled_dot_product_attention(
                          queries[index].transpose(1, 2), keys[index].transpose(1, 2),
                          values[index].transpose(1, 2), mask, dropout, !mask, scale,
                          row.key.size(2) != row.query.size(2))
                          .transpose(1, 2));
  }
  return at::cat(outputs, 1);
}

std::optional<at::Tensor> PackedDocuments::attend_at_once(const QueryKeyValue& row,
                                                          double scale) const {
  const QueryKeyValue inputs = autocast_inputs(
      {row.query.transpose(1, 2), row.key.transpose(1, 2), row.value.transpose(1, 2)});
  const std::optional<FusedKernel> kernel = fused_kernel_for(inputs, false);
  if (!kernel) return std::nullopt;
  const DistributedImpl* impl = nullptr;
  for (const at::Tensor& operand : {inputs.value, inputs.key, inputs.query}) {
    if (distributed_impl(operand) != nullptr) impl = distributed_impl(operand);
    if (impl != nullptr && impl->is_shape_only()) return std::nullopt;
  }
  if (impl == nullptr)
    return fused_document_attention(*kernel, inputs, bounds_, scale).transpose(1, 2);
  const AttentionShards shards(inputs, impl->mesh(), {});
  const QueryKeyValue& own = shards.local();
  const Shape sizes = shards.result_layout()->local_shape(impl->mesh().coordinate());
  const at::Tensor result = element_count(sizes) == 0
                                ? empty_attention(sizes, {own.query, own.key, own.value})
                                : fused_document_attention(*kernel, own, bounds_, scale);
  return shards.distribute_result(result).transpose(1, 2);
}

std::optional<at::Tensor> PackedDocuments::attend(const QueryKeyValue& inputs, double dropout,
                                                  std::optional<double> scale) const {
  const at::Tensor& query = inputs.query;
  // The kernel for documents would draw other numbers under each layout.
  if (!query.is_cpu() && dropout > 0) return std::nullopt;
  const auto as_one_row = [](const at::Tensor& tensor) {
    return tensor.transpose(1, 2).flatten(0, 1).unsqueeze(0);
  };
  const QueryKeyValue row{as_one_row(query), as_one_row(inputs.key), as_one_row(inputs.value)};
  const std::optional<at::Tensor> result =
      query.is_cpu()
          ? attend_one_by_one(row, dropout, scale)
          : attend_at_once(row, scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))));
  if (!result) return std::nullopt;
  return result->squeeze(0).unflatten(0, {query.size(0), query.size(2)});
}

}  // namespace shardwright
