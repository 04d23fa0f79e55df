#pragma once

#include <optional>
#include <span>

#include "shardwright/core/layout/dim_layout.h"

// Cutting a split dimension into pieces, and joining pieces, without moving an element. That works
// where the ranks share each piece, as they share the queries, keys and values of a fused product.

namespace shardwright {

// The pieces one after the other. Nothing, unless all are split over the same parts.
std::optional<DimLayout> concatenated(std::span<const DimLayout> pieces);

// Nothing, unless the range begins and ends between two segments.
std::optional<DimLayout> segments_in(const DimLayout& dim, Range range);

// Where a rank's shard has the indices `range`.
Range local_range(const DimLayout& dim, Range range, const Coordinate& coordinate);

}  // namespace shardwright
