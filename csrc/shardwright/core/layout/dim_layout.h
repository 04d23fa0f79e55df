#pragma once

#include <optional>
#include <vector>

#include "shardwright/core/layout/axis_part.h"
#include "shardwright/core/shape.h"

namespace shardwright {

// Fused products have a handful. A cache that grows by one piece for each token must not go on.
constexpr int64_t kMostSegments = 32;

// One digit of a tensor dimension's index. It is whole, or split over `parts`, in which case the
// rank at position p holds [bounds[p], bounds[p + 1]). The bounds may go round the positions
// several times. Each round is a *segment*, such as the keys of a fused QKV product with grouped
// heads.
struct Factor {
  int64_t extent = 1;
  Parts parts;
  std::vector<int64_t> bounds;

  bool is_split() const { return !parts.empty(); }
  int64_t segment_count() const;
  // Of a factor with one segment.
  Range held_at(const Coordinate& coordinate) const;
  bool operator==(const Factor&) const = default;
};

// Which part of a split factor one rank holds, as torch.chunk has it. Trailing ranks may hold
// nothing. chunk(10, 4, 3) is [9, 10).
Range chunk(int64_t extent, int count, int index);

Factor whole_factor(int64_t extent);

// Chunks by each part in turn.
Factor chunked_factor(int64_t extent, const Parts& parts);

// Gives each position its own size, in each segment.
Factor sized_factor(const Parts& parts, const std::vector<int64_t>& sizes);

// Cuts what each rank holds further over `parts`, in the ratios `units`.
Factor subdivided(const Factor& factor, const Parts& parts, const Shape& units);

// How much of a split factor each position holds, segment by segment.
std::vector<int64_t> sizes_of(const Factor& factor);

// A dimension's factors, major first. A fused QKV weight is {3 whole, heads split, head_dim whole}.
using DimLayout = std::vector<Factor>;

// The one spelling of a dimension: at most one whole factor, then split ones. A whole factor after
// a split one joins it, so 3 heads of 64 held as [2, 1] become 192 held as [128, 64]. A factor of
// several segments never stands alone, so a rank holds one range of a dimension of one factor.
DimLayout canonical(const DimLayout& dim);

// Cuts what each rank holds evenly over further parts.
DimLayout split_further(const DimLayout& dim, const Parts& parts);
// Undoes the splits from the first one on that uses any of `parts`.
DimLayout split_before(const DimLayout& dim, const Parts& parts);

int64_t extent_of(const DimLayout& dim);
int64_t local_extent(const DimLayout& dim, const Coordinate& coordinate);
int64_t largest_local_extent(const DimLayout& dim);
bool has_empty_piece(const DimLayout& dim);
Parts parts_of(const DimLayout& dim);
bool is_split(const DimLayout& dim);

// The ascending ranges of indices that a rank holds. Its shard stores them back to back.
std::vector<Range> runs_of(const DimLayout& dim, const Coordinate& coordinate);

// The same distribution, seen as several dimensions of the given extents. Gives nothing if the
// shards cut across them: 6 held as [3, 3] is 2 x 3, but not 3 x 2.
std::optional<std::vector<DimLayout>> unflatten(const DimLayout& dim, const Shape& extents);

}  // namespace shardwright
