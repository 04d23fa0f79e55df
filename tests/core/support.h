#pragma once

#include <algorithm>
#include <array>
#include <random>

#include "shardwright/core/layout/footprint.h"

namespace shardwright::testing {

// The global row-major position of each element of a rank's shard, straight from the definition:
// an element is held if each of its digits lies in that factor's range.
inline Shape positions_held(const Layout& layout, const Coordinate& coordinate) {
  Shape positions{0};
  for (const DimLayout& dim : layout.dims()) {
    for (const Factor& factor : dim) {
      const Range held = factor.held_at(coordinate);
      Shape finer;
      for (const int64_t position : positions) {
        for (int64_t digit = held.begin; digit < held.end; ++digit) {
          finer.push_back(position * factor.extent + digit);
        }
      }
      positions = finer;
    }
  }
  const Range kept = layout.ragged_range(coordinate);
  return {positions.begin() + kept.begin, positions.begin() + kept.end};
}

// The offsets in a shard that one side of the overlaps names, in the order of a message.
inline Shape offsets_of(const std::vector<Overlap>& overlaps, Window Overlap::* side) {
  Shape all;
  for (const Overlap& overlap : overlaps) {
    Shape offsets{(overlap.*side).offset};
    for (size_t dim = 0; dim < overlap.size.size(); ++dim) {
      Shape finer;
      for (const int64_t offset : offsets) {
        for (int64_t index = 0; index < overlap.size[dim]; ++index) {
          finer.push_back(offset + index * (overlap.*side).strides[dim]);
        }
      }
      offsets = std::move(finer);
    }
    all.insert(all.end(), offsets.begin(), offsets.end());
  }
  return all;
}

inline int below(std::mt19937& random, size_t limit) { return static_cast<int>(random() % limit); }

// The mesh's axes, cut into digits of prime size, in random order.
inline Parts shuffled_digits(std::mt19937& random, const Mesh& mesh) {
  Parts digits;
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    for (int stride = 1, prime = 2; stride < mesh.shape()[axis];) {
      if (mesh.shape()[axis] / stride % prime != 0) {
        ++prime;
        continue;
      }
      digits.push_back({axis, prime, stride});
      stride *= prime;
    }
  }
  std::ranges::shuffle(digits, random);
  return digits;
}

inline Factor random_split(std::mt19937& random, int64_t extent, const Parts& parts) {
  if (below(random, 2) == 0) return chunked_factor(extent, parts);
  Shape sizes(position_count(parts));
  for (int64_t index = 0; index < extent; ++index) ++sizes[below(random, sizes.size())];
  return sized_factor(parts, sizes);
}

// Even, uneven, empty, strided, ragged and pending, in any mix.
inline LayoutRef random_layout(std::mt19937& random, const Mesh& mesh, const Shape& shape) {
  std::vector<Parts> parts_by_factor(2 * shape.size());
  std::vector<Pending> pending;
  std::optional<Ragged> ragged;
  for (const AxisPart& digit : shuffled_digits(random, mesh)) {
    const size_t use = below(random, parts_by_factor.size() + 4);
    if (use < parts_by_factor.size()) {
      parts_by_factor[use].push_back(digit);
    } else if (use == parts_by_factor.size()) {
      constexpr std::array kReductions{ReduceOp::kSum, ReduceOp::kSum, ReduceOp::kAverage,
                                       ReduceOp::kMax, ReduceOp::kMin, ReduceOp::kProduct};
      pending.push_back({kReductions.at(below(random, kReductions.size())), {digit}});
    } else if (use == parts_by_factor.size() + 1 && !ragged) {
      ragged = {digit, 1 + below(random, shape.size()), Shape(digit.size)};
      for (int unit = 0; unit < 3; ++unit) ++ragged->units[below(random, digit.size)];
    }
  }
  std::vector<DimLayout> dims;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const int64_t major = shape[dim] % 2 == 0 ? 2 : 1;
    dims.push_back({random_split(random, major, parts_by_factor[2 * dim]),
                    random_split(random, shape[dim] / major, parts_by_factor[2 * dim + 1])});
  }
  return Layout::make(dims, pending, ragged);
}

}  // namespace shardwright::testing
