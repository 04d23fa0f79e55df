#pragma once

#include "shardwright/core/layout/footprint.h"

// A checkpoint stores a tensor as regions, which say nothing of the meshes that wrote them.

namespace shardwright {

// Ascending ranges of indices for each dimension. The region is their product, and is stored as one
// dense row-major tensor.
using Region = std::vector<std::vector<Range>>;

Shape shape_of_region(const Region& region);
Footprint footprint_of_region(const Region& region);

// A region that is one stretch of a rank's contiguous shard.
struct HeldRegion {
  Region region;
  int64_t offset = 0;
};

// All that a rank holds. A region of more than `most_elements` is cut between its rows.
std::vector<HeldRegion> regions_held(const Layout& layout, const Coordinate& coordinate,
                                     int64_t most_elements);

// Fails unless the regions lie within the shape, and hold each of its elements exactly once.
void check_tiling(const Shape& shape, const std::vector<Region>& regions);

// For each job, which of its `candidates` does it, so that all ranks have about as many bytes.
std::vector<int> choose_writers(const Shape& bytes,
                                const std::vector<std::vector<int>>& candidates);

}  // namespace shardwright
