#include "shardwright/core/layout/footprint.h"

#include <algorithm>

namespace shardwright {
namespace {

using Patch = Footprint::Patch;
using Runs = Footprint::Runs;

Runs placed_runs(const DimLayout& dim, const Coordinate& coordinate) {
  if (dim.size() == 1) {
    const Range held = dim[0].held_at(coordinate);
    return held.size() == 0 ? Runs{} : Runs{{held.begin, held.size(), 0}};
  }
  Runs runs;
  int64_t at = 0;
  for (const Range& run : runs_of(dim, coordinate)) {
    runs.push_back({run.begin, run.size(), at});
    at += run.size();
  }
  return runs;
}

// The runs that the block keeps at the indices `kept`.
Runs restricted(const Runs& runs, Range kept) {
  Runs result;
  for (const Footprint::Run& run : runs) {
    const int64_t first = std::max(run.at, kept.begin);
    const int64_t last = std::min(run.at + run.size, kept.end);
    if (first < last) result.push_back({run.begin + first - run.at, last - first, first});
  }
  return result;
}

// Covers a flat range of a block with boxes, each as large as its starting point allows.
std::vector<Patch> cover_flat_range(Range range, const Patch& block, const Shape& sizes,
                                    const Shape& strides) {
  std::vector<Patch> patches;
  while (range.size() > 0) {
    size_t last = 0;
    while (range.begin % strides[last] != 0 || strides[last] > range.size()) ++last;
    Patch& patch = patches.emplace_back(block);
    int64_t length = 1;
    for (size_t dim = 0; dim <= last; ++dim) {
      const int64_t start = range.begin / strides[dim] % sizes[dim];
      if (dim == last) length = std::min(sizes[dim] - start, range.size() / strides[dim]);
      patch[dim] = restricted(block[dim], {start, start + length});
    }
    range.begin += length * strides[last];
  }
  return patches;
}

// Calls `visit(size, index in the first block, index in the second)` for each common run.
template <typename Visit>
void for_each_common_run(const Runs& first, const Runs& second, const Visit& visit) {
  for (auto run = first.begin(), other = second.begin();
       run != first.end() && other != second.end();) {
    const int64_t begin = std::max(run->begin, other->begin);
    const int64_t end = std::min(run->begin + run->size, other->begin + other->size);
    if (begin < end) {
      visit(end - begin, run->at + begin - run->begin, other->at + begin - other->begin);
    }
    ++(end == run->begin + run->size ? run : other);
  }
}

int64_t common_length(const Runs& first, const Runs& second) {
  int64_t length = 0;
  for_each_common_run(first, second, [&](int64_t size, int64_t, int64_t) { length += size; });
  return length;
}

// `count` runs of one size, evenly spaced in both blocks.
struct Comb {
  int64_t size = 0;
  int64_t source_at = 0;
  int64_t target_at = 0;
  int64_t count = 1;
  int64_t source_step = 0;
  int64_t target_step = 0;

  bool extend(int64_t run_size, int64_t source, int64_t target) {
    if (run_size != size) return false;
    if (count == 1) {
      source_step = source - source_at;
      target_step = target - target_at;
    }
    if (source != source_at + count * source_step || target != target_at + count * target_step) {
      return false;
    }
    ++count;
    return true;
  }
};

std::vector<Comb> common_combs(const Runs& source, const Runs& target) {
  std::vector<Comb> combs;
  for_each_common_run(source, target, [&](int64_t size, int64_t from, int64_t to) {
    if (combs.empty() || !combs.back().extend(size, from, to)) combs.push_back({size, from, to});
  });
  return combs;
}

// Joins the new dimension to the last one where that continues it in both shards.
void append_dim(Overlap& overlap, int64_t size, int64_t source_stride, int64_t target_stride) {
  if (size == 1) return;
  if (!overlap.size.empty() && overlap.source.strides.back() == size * source_stride &&
      overlap.target.strides.back() == size * target_stride) {
    overlap.size.back() *= size;
    overlap.source.strides.back() = source_stride;
    overlap.target.strides.back() = target_stride;
    return;
  }
  overlap.size.push_back(size);
  overlap.source.strides.push_back(source_stride);
  overlap.target.strides.push_back(target_stride);
}

// Each overlap so far, continued by each comb of the next dimension.
void multiply_by_combs(std::vector<Overlap>& overlaps, const std::vector<Comb>& combs,
                       int64_t source_stride, int64_t target_stride) {
  const size_t count = overlaps.size();
  overlaps.resize(count * combs.size());
  for (size_t index = overlaps.size(); index-- > 0;) {
    Overlap& overlap = overlaps[index];
    if (index >= count) overlap = overlaps[index % count];
    const Comb& comb = combs[index / count];
    overlap.source.offset += comb.source_at * source_stride;
    overlap.target.offset += comb.target_at * target_stride;
    append_dim(overlap, comb.count, comb.source_step * source_stride,
               comb.target_step * target_stride);
    append_dim(overlap, comb.size, source_stride, target_stride);
  }
}

template <typename Condition>
bool holds_on_every_rank(const Mesh& mesh, const Condition& condition) {
  for (int index = 0; index < mesh.size(); ++index) {
    if (!condition(mesh.coordinate_at(index))) return false;
  }
  return true;
}

}  // namespace

Footprint footprint_of(const Layout& layout, const Coordinate& coordinate) {
  const Shape sizes = layout.block_shape(coordinate);
  const Range kept =
      layout.ragged() ? layout.ragged_range(coordinate) : Range{0, element_count(sizes)};
  Footprint footprint{{}, contiguous_strides(sizes), -kept.begin, kept.size()};
  if (kept.size() == 0) return footprint;
  Patch block;
  block.reserve(sizes.size());
  for (const DimLayout& dim : layout.dims()) block.push_back(placed_runs(dim, coordinate));
  if (layout.ragged()) {
    footprint.patches = cover_flat_range(kept, block, sizes, footprint.strides);
  } else {
    footprint.patches.push_back(std::move(block));
  }
  return footprint;
}

std::vector<Overlap> intersect(const Footprint& source, const Footprint& target) {
  std::vector<Overlap> all;
  for (const Patch& from : source.patches) {
    for (const Patch& to : target.patches) {
      std::vector<Overlap> overlaps(1, {{}, {source.offset, {}}, {target.offset, {}}});
      for (size_t dim = 0; dim < from.size() && !overlaps.empty(); ++dim) {
        multiply_by_combs(overlaps, common_combs(from[dim], to[dim]), source.strides[dim],
                          target.strides[dim]);
      }
      if (all.empty()) std::swap(all, overlaps);
      std::ranges::move(overlaps, std::back_inserter(all));
    }
  }
  return all;
}

int64_t common_count(const Footprint& first, const Footprint& second) {
  int64_t total = 0;
  for (const Patch& patch : first.patches) {
    for (const Patch& other : second.patches) {
      int64_t count = 1;
      for (size_t dim = 0; dim < patch.size() && count > 0; ++dim) {
        count *= common_length(patch[dim], other[dim]);
      }
      total += count;
    }
  }
  return total;
}

std::optional<Shape> start_within(const Footprint& outer, const Footprint& inner) {
  if (inner.count == 0 || common_count(outer, inner) != inner.count) return std::nullopt;
  Shape start(outer.strides.size(), -1);
  bool is_box = true;
  for (size_t dim = 0; dim < start.size(); ++dim) {
    for_each_common_run(outer.patches[0][dim], inner.patches[0][dim],
                        [&](int64_t /*size*/, int64_t outer_at, int64_t inner_at) {
                          if (inner_at == 0) start[dim] = outer_at;
                          is_box = is_box && outer_at - inner_at == start[dim];
                        });
  }
  return is_box ? std::optional(start) : std::nullopt;
}

bool contains_everywhere(const Layout& outer, const Layout& inner, const Mesh& mesh) {
  if (!outer.is_split()) return true;
  const auto keeps_or_splits = [](const DimLayout& outer_dim, const DimLayout& inner_dim) {
    return !is_split(outer_dim) || outer_dim == inner_dim;
  };
  if (!outer.ragged() && std::ranges::equal(outer.dims(), inner.dims(), keeps_or_splits))
    return true;
  return holds_on_every_rank(mesh, [&](const Coordinate& coordinate) {
    const Footprint held = footprint_of(inner, coordinate);
    return common_count(footprint_of(outer, coordinate), held) == held.count;
  });
}

bool contains_everywhere(const DimLayout& outer, const DimLayout& inner, const Mesh& mesh) {
  if (!is_split(outer) || outer == inner) return true;
  return holds_on_every_rank(mesh, [&](const Coordinate& coordinate) {
    return common_length(placed_runs(outer, coordinate), placed_runs(inner, coordinate)) ==
           local_extent(inner, coordinate);
  });
}

}  // namespace shardwright
