#pragma once

#include <cstdint>
#include <span>

// The passes of a softmax over one row on a CPU. The scores are floats, or the bits of bf16.

namespace shardwright {

// Returns the largest of `least` and the scores. A NaN is passed over.
float peak_of(std::span<const float> scores, float least);
float peak_of(std::span<const uint16_t> scores, float least);

// Writes factor * exp(score - peak), within two units of the last place. No score may exceed the
// peak. What would be a denormal number becomes zero.
void write_exponentials(std::span<const float> scores, float peak, float factor, float* target);
void write_exponentials(std::span<const uint16_t> scores, float peak, float factor, float* target);

}  // namespace shardwright
