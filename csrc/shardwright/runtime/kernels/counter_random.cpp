#include "shardwright/runtime/kernels/counter_random.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "shardwright/core/layout/footprint.h"

namespace shardwright {
namespace {

constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15ULL;
constexpr uint64_t kFirstMultiplier = 0xBF58476D1CE4E5B9ULL;
constexpr uint64_t kSecondMultiplier = 0x94D049BB133111EBULL;
// 52 bits and a half fit a double exactly, which keeps both 0 and 1 out.
constexpr unsigned kDroppedBits = 12;
constexpr double kUnit = 0x1p-52;

// For each dimension, what each index of the patch adds to the global row-major position.
std::vector<Shape> position_terms(const Layout& layout, const Footprint::Patch& patch) {
  const Shape strides = contiguous_strides(layout.shape());
  std::vector<Shape> terms(strides.size());
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    for (const Footprint::Run& run : patch[dim]) {
      for (int64_t index = run.begin; index < run.begin + run.size; ++index)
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

at::Tensor uniform_of_counters(const at::Tensor& outer, const at::Tensor& inner) {
  const at::Tensor bits = outer + inner;
  bits.bitwise_xor_(shifted_right(bits, 30)).mul_(static_cast<int64_t>(kFirstMultiplier));
  bits.bitwise_xor_(shifted_right(bits, 27)).mul_(static_cast<int64_t>(kSecondMultiplier));
  bits.bitwise_xor_(shifted_right(bits, 31));
  return shifted_right(bits, kDroppedBits).to(at::kDouble).add_(0.5).mul_(kUnit);
}

// The numbers for the counters `outer + inner`, which broadcast. It is an operator so that a device
// can be given a kernel that takes one pass.
const auto& uniform_operator() {
  static const auto handle = [] {
    auto* const library = new torch::Library(torch::Library::FRAGMENT, "shardwright", std::nullopt,
                                             __FILE__, __LINE__);
    library->def("counter_uniform(Tensor outer, Tensor inner) -> Tensor",
                 torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, uniform_of_counters));
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("shardwright::counter_uniform", "")
        .typed<decltype(uniform_of_counters)>();
  }();
  return handle;
}

// Counters wrap around, as unsigned integers do.
at::Tensor counters_on(c10::Device device, uint64_t key, Shape positions) {
  for (int64_t& position : positions) position = static_cast<int64_t>(key + position * kIncrement);
  return at::tensor(positions).to(device, at::kLong, /*non_blocking=*/true);
}

}  // namespace

uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * kFirstMultiplier;
  bits = (bits ^ (bits >> 27U)) * kSecondMultiplier;
  return bits ^ (bits >> 31U);
}

at::Tensor counter_uniform(CounterStream stream, const Layout& layout, const Coordinate& coordinate,
                           c10::Device device) {
  if (!device.is_cpu() && !device.is_meta()) {
    return counter_uniform_portable(stream, layout, coordinate, device);
  }
  at::Tensor result =
      at::empty(layout.local_shape(coordinate), at::dtype(at::kDouble).device(device));
  if (device.is_meta()) return result;
  // A shard holds its patches one after another.
  auto* output = result.data_ptr<double>();
  for (const Footprint::Patch& patch : footprint_of(layout, coordinate).patches) {
    output = fill(output, stream.key, stream.start, position_terms(layout, patch));
  }
  return result;
}

at::Tensor counter_uniform_portable(CounterStream stream, const Layout& layout,
                                    const Coordinate& coordinate, c10::Device device) {
  std::vector<at::Tensor> patches;
  for (const Footprint::Patch& patch : footprint_of(layout, coordinate).patches) {
    at::Tensor outer = counters_on(device, stream.key, {stream.start});
    at::Tensor inner = at::zeros_like(outer);
    for (const Shape& terms : position_terms(layout, patch)) {
      outer = (outer + inner).unsqueeze(-1);
      inner = counters_on(device, 0, terms);
    }
    patches.push_back(uniform_operator().call(outer, inner).reshape(-1));
  }
  const Shape shape = layout.local_shape(coordinate);
  if (patches.empty()) return at::empty(shape, at::dtype(at::kDouble).device(device));
  return (patches.size() == 1 ? patches[0] : at::cat(patches)).view(shape);
}

}  // namespace shardwright
