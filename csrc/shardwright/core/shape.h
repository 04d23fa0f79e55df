#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwright {

using Shape = std::vector<int64_t>;

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

inline int64_t element_count(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

inline int64_t round_up(int64_t count, int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

inline Shape contiguous_strides(std::span<const int64_t> shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= shape[dim] > 1 ? shape[dim] : 1;
  }
  return strides;
}

// Extents that do not broadcast are left for the caller to notice.
inline Shape broadcast_shapes(Shape shape, std::span<const int64_t> other) {
  if (other.size() > shape.size()) shape.insert(shape.begin(), other.size() - shape.size(), 1);
  const size_t skipped = shape.size() - other.size();
  for (size_t dim = 0; dim < other.size(); ++dim) {
    if (shape[skipped + dim] == 1) shape[skipped + dim] = other[dim];
  }
  return shape;
}

inline uint64_t mix_hash(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 29U);
}

}  // namespace shardwright
