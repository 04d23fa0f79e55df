#include "shardwright/core/layout/boxes.h"

#include <algorithm>

namespace shardwright {
namespace {

// A box, and where it starts in the rank's block.
struct PlacedBox {
  Shape start;
  Shape size;
  Shape block_start;
};

std::vector<PlacedBox> product_of_runs(const Layout& layout, const Coordinate& coordinate) {
  std::vector<PlacedBox> boxes(1);
  for (const DimLayout& dim : layout.dims()) {
    const std::vector<Range> runs = runs_of(dim, coordinate);
    std::vector<PlacedBox> longer;
    for (const PlacedBox& box : boxes) {
      int64_t block_start = 0;
      for (const Range& run : runs) {
        PlacedBox& next = longer.emplace_back(box);
        next.start.push_back(run.begin);
        next.size.push_back(run.size());
        next.block_start.push_back(block_start);
        block_start += run.size();
      }
    }
    boxes = std::move(longer);
  }
  return boxes;
}

// Covers a flat range of a block with boxes, each as large as its starting point allows.
std::vector<Box> cover_flat_range(Range range, const Shape& block, const Shape& strides) {
  std::vector<Box> boxes;
  while (range.size() > 0) {
    size_t dim = 0;
    while (range.begin % strides[dim] != 0 || strides[dim] > range.size()) ++dim;
    Box box{Shape(block.size()), block, {}};
    for (size_t outer = 0; outer <= dim; ++outer) {
      box.start[outer] = range.begin / strides[outer] % block[outer];
      box.size[outer] = 1;
    }
    box.size[dim] = std::min(block[dim] - box.start[dim], range.size() / strides[dim]);
    range.begin += box.size[dim] * strides[dim];
    boxes.push_back(std::move(box));
  }
  return boxes;
}

bool runs_contain(const std::vector<Range>& outer, const std::vector<Range>& inner) {
  auto candidate = outer.begin();
  for (const Range& run : inner) {
    while (candidate != outer.end() && candidate->end < run.end) ++candidate;
    if (candidate == outer.end() || candidate->begin > run.begin) return false;
  }
  return true;
}

}  // namespace

std::vector<Box> boxes_of(const Layout& layout, const Coordinate& coordinate) {
  const Shape block = layout.block_shape(coordinate);
  const Shape strides = contiguous_strides(block);
  if (block.empty()) return {Box{}};
  const Range kept = layout.ragged_range(coordinate);
  const std::vector<Box> covers = cover_flat_range(kept, block, strides);
  std::vector<Box> boxes;
  for (const PlacedBox& placed : product_of_runs(layout, coordinate)) {
    for (const Box& cover : covers) {
      Box box{placed.start, placed.size, {-kept.begin, strides}};
      for (size_t dim = 0; dim < block.size(); ++dim) {
        const int64_t begin = std::max(placed.block_start[dim], cover.start[dim]);
        const int64_t end = std::min(placed.block_start[dim] + placed.size[dim],
                                     cover.start[dim] + cover.size[dim]);
        box.start[dim] += begin - placed.block_start[dim];
        box.size[dim] = std::max<int64_t>(end - begin, 0);
        box.window.offset += begin * strides[dim];
      }
      if (element_count(box.size) > 0) boxes.push_back(std::move(box));
    }
  }
  return boxes;
}

std::vector<Overlap> intersect(const std::vector<Box>& source, const std::vector<Box>& target) {
  std::vector<Overlap> overlaps;
  Shape start;
  Shape size;
  for (const Box& from : source) {
    for (const Box& to : target) {
      start.clear();
      size.clear();
      for (size_t dim = 0; dim < from.start.size(); ++dim) {
        const int64_t begin = std::max(from.start[dim], to.start[dim]);
        const int64_t end =
            std::min(from.start[dim] + from.size[dim], to.start[dim] + to.size[dim]);
        if (end <= begin) break;
        start.push_back(begin);
        size.push_back(end - begin);
      }
      if (size.size() != from.start.size()) continue;
      Overlap& common = overlaps.emplace_back(Overlap{size, from.window, to.window});
      for (size_t dim = 0; dim < start.size(); ++dim) {
        common.source.offset += (start[dim] - from.start[dim]) * from.window.strides[dim];
        common.target.offset += (start[dim] - to.start[dim]) * to.window.strides[dim];
      }
    }
  }
  return overlaps;
}

bool contains_everywhere(const Layout& outer, const Layout& inner, const Mesh& mesh) {
  if (outer.ragged()) return outer.ragged() == inner.ragged() && outer.dims() == inner.dims();
  for (size_t dim = 0; dim < outer.dims().size(); ++dim) {
    const DimLayout& outer_dim = outer.dims()[dim];
    const DimLayout& inner_dim = inner.dims()[dim];
    if (!is_split(outer_dim) || outer_dim == inner_dim) continue;
    for (int index = 0; index < mesh.size(); ++index) {
      const Coordinate coordinate = mesh.coordinate_at(index);
      if (!runs_contain(runs_of(outer_dim, coordinate), runs_of(inner_dim, coordinate))) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace shardwright
