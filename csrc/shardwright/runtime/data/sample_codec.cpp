#include "shardwright/runtime/data/sample_codec.h"

#include <ATen/Functions.h>

#include <cstring>
#include <span>

namespace shardwright {
namespace {

// Calls `write` with each run of the sample's bytes.
template <typename Write>
void for_each_encoded_run(const DataSample& sample, const Write& write) {
  const auto write_number = [&](int64_t number) { write(&number, sizeof(number)); };
  write_number(std::ssize(sample));
  for (const auto& [name, given] : sample) {
    const at::Tensor tensor = given.contiguous();
    write_number(std::ssize(name));
    write(name.data(), name.size());
    write_number(static_cast<int64_t>(tensor.scalar_type()));
    write_number(tensor.dim());
    for (const int64_t extent : tensor.sizes()) write_number(extent);
    if (tensor.numel() > 0) write(tensor.const_data_ptr(), tensor.nbytes());
  }
}

}  // namespace

int64_t encoded_size(const DataSample& sample) {
  size_t total = 0;
  for_each_encoded_run(sample, [&](const void* /*data*/, size_t count) { total += count; });
  return static_cast<int64_t>(total);
}

at::Tensor encode_samples(const std::vector<DataSample>& samples) {
  int64_t total = 0;
  for (const DataSample& sample : samples) total += encoded_size(sample);
  at::Tensor bytes = at::empty({total}, at::kByte);
  auto* next = bytes.data_ptr<uint8_t>();
  for (const DataSample& sample : samples) {
    for_each_encoded_run(sample, [&](const void* data, size_t count) {
      next = std::copy_n(static_cast<const uint8_t*>(data), count, next);
    });
  }
  return bytes;
}

std::vector<DataSample> decode_samples(const at::Tensor& bytes) {
  std::span left(bytes.const_data_ptr<uint8_t>(), bytes.numel());
  const auto read = [&](void* target, size_t count) {
    TORCH_CHECK(count <= left.size(), "a message ends within a sample");
    if (count > 0) std::memcpy(target, left.data(), count);
    left = left.subspan(count);
  };
  const auto read_number = [&] {
    int64_t number = 0;
    read(&number, sizeof(number));
    return number;
  };
  std::vector<DataSample> samples;
  while (!left.empty()) {
    DataSample& sample = samples.emplace_back();
    for (int64_t fields = read_number(); fields > 0; --fields) {
      std::string name(read_number(), '\0');
      read(name.data(), name.size());
      const auto type = static_cast<at::ScalarType>(read_number());
      std::vector<int64_t> shape(read_number());
      for (int64_t& extent : shape) extent = read_number();
      const at::Tensor& tensor = sample[name] = at::empty(shape, type);
      read(tensor.data_ptr(), tensor.nbytes());
    }
  }
  return samples;
}

}  // namespace shardwright
