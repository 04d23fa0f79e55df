#include "shardwright/runtime/kernels/counter_random.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

namespace shardwright {
namespace {

constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15ULL;
constexpr uint64_t kFirstMultiplier = 0xBF58476D1CE4E5B9ULL;
constexpr uint64_t kSecondMultiplier = 0x94D049BB133111EBULL;
// 52 bits and a half fit a double exactly, which keeps both 0 and 1 out.
constexpr unsigned kDroppedBits = 12;
constexpr double kUnit = 0x1p-52;

// For each dimension, what each local index adds to the global row-major position.
std::vector<Shape> position_terms(const Layout& layout, const Coordinate& coordinate) {
  const Shape strides = contiguous_strides(layout.shape());
  std::vector<Shape> terms(strides.size());
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    for (const Range& run : runs_of(layout.dims()[dim], coordinate)) {
      for (int64_t index = run.begin; index < run.end; ++index)
        terms[dim].push_back(index * strides[dim]);
    }
  }
  return terms;
}

double to_unit(uint64_t key, int64_t position) {
  const auto bits = static_cast<int64_t>(scramble(key + position * kIncrement) >> kDroppedBits);
  return (static_cast<double>(bits) + 0.5) * kUnit;
}

double* fill(double* output, uint64_t key, int64_t position, std::span<const Shape> terms) {
  if (terms.empty()) {
    *output++ = to_unit(key, position);
  } else if (terms.size() == 1) {
    for (const int64_t term : terms[0]) *output++ = to_unit(key, position + term);
  } else {
    for (const int64_t term : terms[0])
      output = fill(output, key, position + term, terms.subspan(1));
  }
  return output;
}

// Tensors shift with the sign.
at::Tensor shifted_right(const at::Tensor& bits, unsigned count) {
  return at::bitwise_right_shift(bits, int64_t{count})
      .bitwise_and_(static_cast<int64_t>(~uint64_t{0} >> count));
}

}  // namespace

uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * kFirstMultiplier;
  bits = (bits ^ (bits >> 27U)) * kSecondMultiplier;
  return bits ^ (bits >> 31U);
}

at::Tensor counter_uniform(CounterStream stream, const Layout& layout, const Coordinate& coordinate,
                           c10::Device device) {
  if (layout.ragged()) {
    const Range kept = layout.ragged_range(coordinate);
    return counter_uniform(stream, *Layout::make(layout.dims()), coordinate, device)
        .view(-1)
        .slice(0, kept.begin, kept.end);
  }
  if (!device.is_cpu() && !device.is_meta()) {
    return counter_uniform_portable(stream, layout, coordinate, device);
  }
  at::Tensor result =
      at::empty(layout.local_shape(coordinate), at::dtype(at::kDouble).device(device));
  if (device.is_cpu()) {
    fill(result.data_ptr<double>(), stream.key, stream.start, position_terms(layout, coordinate));
  }
  return result;
}

at::Tensor counter_uniform_portable(CounterStream stream, const Layout& layout,
                                    const Coordinate& coordinate, c10::Device device) {
  const auto options = at::dtype(at::kLong).device(device);
  at::Tensor bits = at::full({}, stream.start, options);
  for (const Shape& terms : position_terms(layout, coordinate)) {
    bits = bits.unsqueeze(-1) + at::tensor(terms, options);
  }
  bits.mul_(static_cast<int64_t>(kIncrement)).add_(static_cast<int64_t>(stream.key));
  bits.bitwise_xor_(shifted_right(bits, 30)).mul_(static_cast<int64_t>(kFirstMultiplier));
  bits.bitwise_xor_(shifted_right(bits, 27)).mul_(static_cast<int64_t>(kSecondMultiplier));
  bits.bitwise_xor_(shifted_right(bits, 31));
  return shifted_right(bits, kDroppedBits).to(at::kDouble).add_(0.5).mul_(kUnit);
}

}  // namespace shardwright
