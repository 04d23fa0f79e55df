#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

// Samples as bytes, for ranks of one job. Nothing stores them, so the encoding has no version.

namespace shardwright {

// Dense tensors in host memory, by the names of their fields.
using DataSample = std::map<std::string, at::Tensor>;

int64_t encoded_size(const DataSample& sample);
at::Tensor encode_samples(const std::vector<DataSample>& samples);
std::vector<DataSample> decode_samples(const at::Tensor& bytes);

}  // namespace shardwright
