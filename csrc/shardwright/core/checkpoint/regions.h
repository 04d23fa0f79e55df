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

// Lists all that a rank holds. A region of more than `most_elements` is cut between its rows.
std::vector<HeldRegion> regions_held(const Layout& layout, const Coordinate& coordinate,
                                     int64_t most_elements);

// Counts the elements of a shape that was read from a file, and fails if no tensor could have it.
int64_t checked_element_count(const Shape& shape);
// Fails unless the region lies within the shape, and is not empty.
void check_region(const Shape& shape, const Region& region);
// Fails unless such regions hold each element of `wanted`, and no element twice.
void check_cover(const Footprint& wanted, const std::vector<Region>& regions);
// Does all three checks for a whole tensor.
void check_tiling(const Shape& shape, const std::vector<Region>& regions);

}  // namespace shardwright
