#include "shardwright/runtime/tensor/packing.h"

#include <ATen/Functions.h>

namespace shardwright {
namespace {

at::Tensor window_in(const at::Tensor& shard, const Shape& size, const Window& window) {
  return shard.as_strided(size, window.strides, shard.storage_offset() + window.offset);
}

// Calls `visit(overlap, its place in the message)`.
template <typename Visit>
void for_each_packed(const at::Tensor& message, const Overlaps& overlaps, const Visit& visit) {
  int64_t offset = 0;
  for (const Overlap& overlap : overlaps) {
    visit(overlap, window_in(message, overlap.size, {offset, contiguous_strides(overlap.size)}));
    offset += element_count(overlap.size);
  }
}

}  // namespace

void copy_overlaps(const at::Tensor& target, const at::Tensor& source, const Overlaps& overlaps) {
  for (const Overlap& overlap : overlaps) {
    window_in(target, overlap.size, overlap.target)
        .copy_(window_in(source, overlap.size, overlap.source));
  }
}

std::optional<Range> stretch_of(const Overlaps& overlaps, Window Overlap::* side) {
  if (overlaps.empty()) return Range{};
  Range stretch{(overlaps[0].*side).offset, (overlaps[0].*side).offset};
  for (const Overlap& overlap : overlaps) {
    const Window& window = overlap.*side;
    if (window.offset != stretch.end || window.strides != contiguous_strides(overlap.size))
      return std::nullopt;
    stretch.end += element_count(overlap.size);
  }
  return stretch;
}

at::Tensor view_of_stretch(const at::Tensor& shard, Range stretch) {
  return shard.as_strided({stretch.size()}, {1}, shard.storage_offset() + stretch.begin);
}

int64_t count_of(const Overlaps& overlaps) {
  int64_t count = 0;
  for (const Overlap& overlap : overlaps) count += element_count(overlap.size);
  return count;
}

void pack_into(const at::Tensor& message, const at::Tensor& source, const Overlaps& overlaps) {
  for_each_packed(message, overlaps, [&](const Overlap& overlap, const at::Tensor& place) {
    place.copy_(window_in(source, overlap.size, overlap.source));
  });
}

at::Tensor packed(const at::Tensor& source, const Overlaps& overlaps) {
  if (const auto stretch = stretch_of(overlaps, &Overlap::source))
    return view_of_stretch(source, *stretch);
  at::Tensor message = at::empty({count_of(overlaps)}, source.options());
  pack_into(message, source, overlaps);
  return message;
}

void unpack(const at::Tensor& target, const at::Tensor& message, const Overlaps& overlaps) {
  for_each_packed(message, overlaps, [&](const Overlap& overlap, const at::Tensor& place) {
    window_in(target, overlap.size, overlap.target).copy_(place);
  });
}

}  // namespace shardwright
