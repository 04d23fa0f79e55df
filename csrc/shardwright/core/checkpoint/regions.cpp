#include "shardwright/core/checkpoint/regions.h"

#include <algorithm>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// The indices at the places `places` among those that the ranges list.
std::vector<Range> ranges_at(const std::vector<Range>& ranges, Range places) {
  std::vector<Range> taken;
  int64_t at = 0;
  for (const Range& range : ranges) {
    const int64_t first = std::max<int64_t>(places.begin - at, 0);
    const int64_t last = std::min(places.end - at, range.size());
    if (first < last) taken.push_back({range.begin + first, range.begin + last});
    at += range.size();
  }
  return taken;
}

void add_slabs(const HeldRegion& whole, int64_t most_elements, std::vector<HeldRegion>& slabs) {
  const Shape shape = shape_of_region(whole.region);
  const int64_t count = element_count(shape);
  if (count <= most_elements) {
    slabs.push_back(whole);
    return;
  }
  const auto dim =
      std::ranges::find_if(shape, [](int64_t extent) { return extent > 1; }) - shape.begin();
  const int64_t row = count / shape[dim];
  const int64_t rows = std::max<int64_t>(most_elements / row, 1);
  for (int64_t first = 0; first < shape[dim]; first += rows) {
    HeldRegion slab{whole.region, whole.offset + first * row};
    slab.region[dim] = ranges_at(whole.region[dim], {first, first + rows});
    add_slabs(slab, most_elements, slabs);
  }
}

}  // namespace

Shape shape_of_region(const Region& region) {
  Shape shape(region.size());
  for (size_t dim = 0; dim < region.size(); ++dim) {
    for (const Range& range : region[dim]) shape[dim] += range.size();
  }
  return shape;
}

Footprint footprint_of_region(const Region& region) {
  Footprint::Patch patch(region.size());
  for (size_t dim = 0; dim < region.size(); ++dim) {
    int64_t at = 0;
    for (const Range& range : region[dim])
      patch[dim].push_back({range.begin, range.size(), std::exchange(at, at + range.size())});
  }
  const Shape shape = shape_of_region(region);
  return {{patch}, contiguous_strides(shape), 0, element_count(shape)};
}

std::vector<HeldRegion> regions_held(const Layout& layout, const Coordinate& coordinate,
                                     int64_t most_elements) {
  const Footprint footprint = footprint_of(layout, coordinate);
  std::vector<HeldRegion> slabs;
  for (const Footprint::Patch& patch : footprint.patches) {
    HeldRegion whole{Region(patch.size()), footprint.offset};
    for (size_t dim = 0; dim < patch.size(); ++dim) {
      whole.offset += patch[dim][0].at * footprint.strides[dim];
      for (const Footprint::Run& run : patch[dim])
        whole.region[dim].push_back({run.begin, run.begin + run.size});
    }
    add_slabs(whole, most_elements, slabs);
  }
  return slabs;
}

int64_t checked_element_count(const Shape& shape) {
  // Far beyond any real tensor, and small enough to count its bytes.
  constexpr int64_t kMostElements = INT64_MAX >> 8U;
  int64_t bound = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > kMostElements / bound)
      fail("no tensor has the shape ", bracketed(shape));
    bound *= std::max<int64_t>(extent, 1);
  }
  return element_count(shape);
}

void check_region(const Shape& shape, const Region& region) {
  if (region.size() != shape.size()) fail("a piece has ", region.size(), " dimensions");
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    int64_t end = 0;
    for (const Range& range : region[dim]) {
      if (range.begin < std::exchange(end, range.end) || range.end <= range.begin ||
          range.end > shape[dim])
        fail("a piece has the indices ", range.begin, " to ", range.end, " in dimension ", dim);
    }
    if (region[dim].empty()) fail("a piece is empty");
  }
}

void check_cover(const Footprint& wanted, const std::vector<Region>& regions) {
  std::vector<Footprint> footprints;
  int64_t covered = 0;
  for (const Region& region : regions) {
    covered += common_count(footprints.emplace_back(footprint_of_region(region)), wanted);
    if (covered > wanted.count) fail("its pieces overlap");
  }
  if (covered < wanted.count)
    fail("its pieces hold ", covered, " of its ", wanted.count, " elements");
  if (wanted.strides.empty()) return;
  // Only pieces whose rows meet are compared.
  const auto rows = [](const Footprint& footprint) -> Range {
    const Footprint::Runs& runs = footprint.patches[0][0];
    return {runs[0].begin, runs.back().begin + runs.back().size};
  };
  std::ranges::sort(footprints, {}, [&](const Footprint& piece) { return rows(piece).begin; });
  for (auto piece = footprints.begin(); piece != footprints.end(); ++piece) {
    for (auto later = piece + 1; later != footprints.end() && rows(*later).begin < rows(*piece).end;
         ++later) {
      if (common_count(*piece, *later) > 0) fail("its pieces overlap");
    }
  }
}

void check_tiling(const Shape& shape, const std::vector<Region>& regions) {
  checked_element_count(shape);
  for (const Region& region : regions) check_region(shape, region);
  check_cover(footprint_of(*Layout::replicated(shape), {}), regions);
}

}  // namespace shardwright
