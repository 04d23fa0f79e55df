// This file is compiled with the options that vectorise its loops.

#include "shardwright/core/loss/exponentials.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numbers>

#include "shardwright/core/vectors.h"

namespace shardwright {
namespace {

float as_float(float score) { return score; }
float as_float(uint16_t score) { return std::bit_cast<float>(uint32_t{score} << 16U); }

// exp(x) = 2^n * exp(r), where r is small enough for eight terms of its series.
float exponential(float x) {
  constexpr float kSmallest = -87.0F;
  // Adding this rounds to an integer, which is then in the sum's low bits.
  constexpr float kRounder = 0x1.8p23F;
  // ln 2 in two parts, of which the first has so few bits that its multiples are exact.
  constexpr float kLogHigh = 0x1.63p-1F;
  constexpr auto kLogLow = static_cast<float>(std::numbers::ln2 - kLogHigh);
  const float rounded = x * std::numbers::log2e_v<float> + kRounder;
  const float n = rounded - kRounder;
  const float r = x - n * kLogHigh - n * kLogLow;
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * r + term;
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127U) << 23U);
  return x < kSmallest ? 0 : series * power;
}

template <typename Score>
float largest(std::span<const Score> scores, float least) {
  constexpr size_t kLanes = 32;
  std::array<float, kLanes> peaks{};
  peaks.fill(least);
  size_t at = 0;
  for (; at + kLanes <= scores.size(); at += kLanes) {
#pragma GCC unroll 1
    for (size_t lane = 0; lane < kLanes; ++lane)
      peaks[lane] = std::max(peaks[lane], as_float(scores[at + lane]));
  }
  for (; at < scores.size(); ++at) peaks[0] = std::max(peaks[0], as_float(scores[at]));
  return std::ranges::max(peaks);
}

template <typename Score>
void exponentiate(std::span<const Score> scores, float peak, float factor, float* target) {
  for (size_t at = 0; at < scores.size(); ++at)
    target[at] = factor * exponential(as_float(scores[at]) - peak);
}

}  // namespace

SHARDWRIGHT_WIDEST_VECTORS
float peak_of(std::span<const float> scores, float least) { return largest(scores, least); }

SHARDWRIGHT_WIDEST_VECTORS
float peak_of(std::span<const uint16_t> scores, float least) { return largest(scores, least); }

SHARDWRIGHT_WIDEST_VECTORS
void write_exponentials(std::span<const float> scores, float peak, float factor, float* target) {
  exponentiate(scores, peak, factor, target);
}

SHARDWRIGHT_WIDEST_VECTORS
void write_exponentials(std::span<const uint16_t> scores, float peak, float factor, float* target) {
  exponentiate(scores, peak, factor, target);
}

}  // namespace shardwright
