#include "shardwright/core/reshard/waypoints.h"

#include <algorithm>

#include "shardwright/core/layout/footprint.h"

namespace shardwright {
namespace {

// The dimension without its innermost part, which must exist.
DimLayout coarsened(DimLayout dim) {
  Factor& factor = dim.back();
  const auto step = static_cast<size_t>(factor.parts.back().size);
  factor.parts.pop_back();
  std::vector<int64_t> bounds;
  for (size_t index = 0; index < factor.bounds.size(); index += step) {
    bounds.push_back(factor.bounds[index]);
  }
  factor.bounds = factor.is_split() ? std::move(bounds) : std::vector<int64_t>{};
  return canonical(dim);
}

DimLayout dim_toward(const DimLayout& current, DimLayout target, const Parts& allowed,
                     const Mesh& mesh) {
  const Parts held = parts_of(current);
  for (; is_split(target) && includes(parts_of(target), held); target = coarsened(target)) {
    const std::optional<Parts> added = without(parts_of(target), held);
    if (added && includes(allowed, *added) && contains_everywhere(current, target, mesh)) {
      return target;
    }
  }
  return current;
}

}  // namespace

LayoutRef split_toward(const Layout& current, const Layout& target, const Parts& allowed,
                       const Mesh& mesh) {
  // Splitting the block further would move the ends of a ragged range.
  if (current.ragged()) return current.with_pending({});
  std::vector<DimLayout> dims;
  dims.reserve(current.dims().size());
  for (size_t dim = 0; dim < current.dims().size(); ++dim) {
    dims.push_back(dim_toward(current.dims()[dim], target.dims()[dim], allowed, mesh));
  }
  const bool takes_range =
      target.ragged() && dims == target.dims() && includes(allowed, {target.ragged()->part});
  return Layout::make(std::move(dims), {}, takes_range ? target.ragged() : std::nullopt);
}

LayoutRef spread_over(const Layout& layout, const Parts& parts) {
  LayoutRef best;
  int64_t smallest = layout.largest_local_count();
  const size_t first = layout.ragged() ? layout.ragged()->dim_count : 0;
  for (size_t dim = first; dim < layout.dims().size() && !parts.empty(); ++dim) {
    std::vector<DimLayout> dims = layout.dims();
    dims[dim].back() = subdivided(dims[dim].back(), parts, Shape(position_count(parts), 1));
    LayoutRef spread = Layout::make(std::move(dims), {}, layout.ragged());
    if (spread->largest_local_count() >= smallest) continue;
    smallest = spread->largest_local_count();
    best = std::move(spread);
  }
  return best;
}

}  // namespace shardwright
