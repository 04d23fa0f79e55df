#include "shardwright/core/layout/segments.h"

#include <algorithm>

namespace shardwright {
namespace {

// The dimension as one split factor, with a segment for each index of a whole factor before it.
std::optional<Factor> as_segments(const DimLayout& dim) {
  const Factor& minor = dim.back();
  if (!minor.is_split() || dim.size() > 2 || (dim.size() == 2 && dim[0].is_split()))
    return std::nullopt;
  const int64_t repeats = dim.size() == 2 ? dim[0].extent : 1;
  if (repeats * minor.segment_count() > kMostSegments) return std::nullopt;
  Factor flat{repeats * minor.extent, minor.parts, {0}};
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    for (const int64_t bound : std::span(minor.bounds).subspan(1))
      flat.bounds.push_back(repeat * minor.extent + bound);
  }
  return flat;
}

}  // namespace

std::optional<DimLayout> concatenated(std::span<const DimLayout> pieces) {
  Factor joined{0, {}, {0}};
  for (const DimLayout& piece : pieces) {
    if (extent_of(piece) == 0) continue;
    const std::optional<Factor> own = as_segments(piece);
    if (!own || (joined.is_split() && own->parts != joined.parts)) return std::nullopt;
    for (const int64_t bound : std::span(own->bounds).subspan(1))
      joined.bounds.push_back(joined.extent + bound);
    joined.extent += own->extent;
    joined.parts = own->parts;
  }
  if (!joined.is_split() || joined.segment_count() > kMostSegments) return std::nullopt;
  return canonical({joined});
}

std::optional<DimLayout> segments_in(const DimLayout& dim, Range range) {
  const std::optional<Factor> all = as_segments(dim);
  if (!all) return std::nullopt;
  if (range.size() == 0) return DimLayout{whole_factor(0)};
  const auto count = static_cast<size_t>(position_count(all->parts));
  Factor piece{range.size(), all->parts, {0}};
  for (size_t first = 0; first + 1 < all->bounds.size(); first += count) {
    const Range segment{all->bounds[first], all->bounds[first + count]};
    if (segment.end <= range.begin || segment.begin >= range.end) continue;
    if (segment.begin < range.begin || segment.end > range.end) return std::nullopt;
    for (const int64_t bound : std::span(all->bounds).subspan(first + 1, count))
      piece.bounds.push_back(bound - range.begin);
  }
  return canonical({piece});
}

Range local_range(const DimLayout& dim, Range range, const Coordinate& coordinate) {
  Range local;
  for (const Range& run : runs_of(dim, coordinate)) {
    local.begin += std::clamp(range.begin, run.begin, run.end) - run.begin;
    local.end += std::clamp(range.end, run.begin, run.end) - run.begin;
  }
  return local;
}

}  // namespace shardwright
