// Gathering a unit in 8 bits.

#include <ATen/Functions.h>

#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/sharding/unit.h"

namespace shardwright {

void Unit::gather_as_float8(std::optional<Float8> format) {
  TORCH_CHECK(!format || format->scales.numel() == std::ssize(parameters_),
              "a unit needs one scale for each parameter");
  // Whoever reads the weights next may not be a product that rounds them.
  if (float8_ && !format) is_current_ = false;
  if (is_shared() && !options_.stays_gathered && !options_.offloads) float8_ = std::move(format);
}

Wait Unit::start_float8_gather(const Float8& format) {
  const at::Tensor bytes = new_buffer(gathered_.sizes(), gathered_.options().dtype(at::kByte));
  const at::Tensor values = bytes.view(format.type);
  const at::Tensor own = own_piece_of(values);
  for (int64_t index = 0; index < std::ssize(parameters_); ++index) {
    const Range& range = parameters_[index].own;
    // A product rounds the weight that it would have been given, which is of the compute type. A
    // scale with a dimension makes the multiplication one of floats.
    own.slice(0, range.begin, range.end)
        .copy_(shard_.slice(0, range.begin, range.end)
                   .to(gathered_.scalar_type())
                   .mul(format.scales.narrow(0, index, 1)));
  }
  return [this, values, scales = format.scales, wait = shards_.start_gather(bytes, pieces_)] {
    wait();
    for (int64_t index = 0; index < std::ssize(parameters_); ++index) {
      const Range& range = parameters_[index].whole;
      gathered_.slice(0, range.begin, range.end)
          .copy_(values.slice(0, range.begin, range.end))
          .div_(scales.narrow(0, index, 1));
    }
  };
}

}  // namespace shardwright
