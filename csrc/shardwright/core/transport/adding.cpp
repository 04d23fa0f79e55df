// Built with -O3, under which these loops become vector instructions.

#include "shardwright/core/transport/adding.h"

#include <algorithm>
#include <array>
#include <bit>

#include "shardwright/core/vectors.h"

namespace shardwright {
namespace {

template <typename Number>
struct Exact {
  using Stored = Number;
  static Number widen(Number value) { return value; }
  static Number narrow(Number value) { return value; }
};

struct BrainFloat {
  using Stored = uint16_t;
  static float widen(uint16_t value) { return std::bit_cast<float>(uint32_t{value} << 16U); }
  // To the nearest, and a tie to the even one. Rounding could turn a NaN into an infinity.
  static uint16_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return (is_nan ? 0x7FC00000U : bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  }
};

template <typename Format>
void add_as(std::span<const std::byte* const> terms, std::byte* total, size_t count) {
  using Stored = Format::Stored;
  if (terms.size() == 2) {
    const auto* first = reinterpret_cast<const Stored*>(terms[0]);
    const auto* second = reinterpret_cast<const Stored*>(terms[1]);
    auto* result = reinterpret_cast<Stored*>(total);
    for (size_t at = 0; at < count; ++at)
      result[at] = Format::narrow(Format::widen(first[at]) + Format::widen(second[at]));
    return;
  }
  constexpr size_t kBlock = 512;
  std::array<decltype(Format::widen(0)), kBlock> sums;
  for (size_t begin = 0; begin < count; begin += kBlock) {
    const size_t size = std::min(kBlock, count - begin);
    const auto block_of = [&](size_t term) {
      return reinterpret_cast<const Stored*>(terms[term]) + begin;
    };
    const Stored* first = block_of(0);
    const Stored* second = block_of(1);
    for (size_t at = 0; at < size; ++at)
      sums[at] = Format::widen(first[at]) + Format::widen(second[at]);
    for (size_t term = 2; term < terms.size(); ++term) {
      const Stored* next = block_of(term);
      for (size_t at = 0; at < size; ++at) sums[at] += Format::widen(next[at]);
    }
    Stored* result = reinterpret_cast<Stored*>(total) + begin;
    for (size_t at = 0; at < size; ++at) result[at] = Format::narrow(sums[at]);
  }
}

}  // namespace

size_t width_of(Element element) {
  if (element == Element::kBFloat16) return 2;
  return element == Element::kFloat || element == Element::kInt32 ? 4 : 8;
}

SHARDWRIGHT_WIDEST_VECTORS
void widen_to_float(const std::byte* source, std::byte* target, size_t count) {
  const auto* narrow = reinterpret_cast<const uint16_t*>(source);
  std::transform(narrow, narrow + count, reinterpret_cast<float*>(target), BrainFloat::widen);
}

SHARDWRIGHT_WIDEST_VECTORS
void add_in_order(Element element, std::span<const std::byte* const> terms, std::byte* total,
                  size_t count) {
  switch (element) {
    case Element::kFloat:
      return add_as<Exact<float>>(terms, total, count);
    case Element::kDouble:
      return add_as<Exact<double>>(terms, total, count);
    case Element::kBFloat16:
      return add_as<BrainFloat>(terms, total, count);
    case Element::kInt32:
      return add_as<Exact<uint32_t>>(terms, total, count);
    case Element::kInt64:
      return add_as<Exact<uint64_t>>(terms, total, count);
  }
}

}  // namespace shardwright
