#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardwright {

enum class Element : uint8_t { kFloat, kDouble, kBFloat16, kInt32, kInt64 };

size_t width_of(Element element);

// Adds two or more arrays from the first to the last. `total` may be one of them. bf16 is added in
// fp32 and rounded once, and integers wrap around.
void add_in_order(Element element, std::span<const std::byte* const> terms, std::byte* total,
                  size_t count);

// Converts bf16 to fp32, which is exact.
void widen_to_float(const std::byte* source, std::byte* target, size_t count);

}  // namespace shardwright
