#pragma once

#include <c10/core/ScalarType.h>

#include <vector>

// A processor without instructions for bf16 or fp16 leaves PyTorch with products that are 4 to 30
// times slower than those of fp32. They add up in fp32 too, so widening the operands and rounding
// the result once changes only the order of the sums.

namespace shardwright {

// Has every step on a CPU widen its products and its attention for these types.
void widen_products_of(const std::vector<c10::ScalarType>& types);

// While one lives, they are widened outside steps too, so that a measurement sees what a step does.
class WideProductsEverywhere {
 public:
  WideProductsEverywhere();
  ~WideProductsEverywhere();
  WideProductsEverywhere(const WideProductsEverywhere&) = delete;
  WideProductsEverywhere& operator=(const WideProductsEverywhere&) = delete;
};

}  // namespace shardwright
