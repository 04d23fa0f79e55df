#include "shardwright/core/layout/dim_layout.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

int64_t size_at(const Factor& factor, int position, int count) {
  int64_t size = 0;
  for (size_t index = position; index + 1 < factor.bounds.size(); index += count)
    size += factor.bounds[index + 1] - factor.bounds[index];
  return size;
}

// None is empty.
std::vector<Range> ranges_at(const Factor& factor, const Coordinate& coordinate) {
  if (!factor.is_split()) return std::vector<Range>(factor.extent > 0 ? 1 : 0, {0, factor.extent});
  std::vector<Range> ranges;
  for (size_t index = position_in(factor.parts, coordinate); index + 1 < factor.bounds.size();
       index += position_count(factor.parts)) {
    if (factor.bounds[index + 1] > factor.bounds[index])
      ranges.push_back({factor.bounds[index], factor.bounds[index + 1]});
  }
  return ranges;
}

int64_t largest_piece(const Factor& factor) {
  if (!factor.is_split()) return factor.extent;
  int64_t largest = 0;
  for (int position = 0, count = position_count(factor.parts); position < count; ++position)
    largest = std::max(largest, size_at(factor, position, count));
  return largest;
}

// Equal segments are a whole factor before a split one. Empty ones are dropped.
DimLayout with_fewest_segments(const Factor& factor) {
  const int count = position_count(factor.parts);
  Shape sizes;
  for (auto first = factor.bounds.begin(); first + 1 != factor.bounds.end(); first += count) {
    for (int position = 0; first[count] > *first && position < count; ++position)
      sizes.push_back(first[position + 1] - first[position]);
  }
  int64_t period = count;
  while (std::ssize(sizes) % period != 0 ||
         !std::equal(sizes.begin() + period, sizes.end(), sizes.begin()))
    period += count;
  const int64_t repeats = std::ssize(sizes) / period;
  sizes.resize(period);
  return {whole_factor(repeats), sized_factor(factor.parts, sizes)};
}

// Requires that no rank holds more than one index of `major`, so that what it holds is contiguous.
Factor join_split_factors(const Factor& major, const Factor& minor) {
  Factor joined{major.extent * minor.extent, major.parts, {0}};
  joined.parts.insert(joined.parts.end(), minor.parts.begin(), minor.parts.end());
  joined.parts = simplified(joined.parts);
  for (size_t outer = 1; outer < major.bounds.size(); ++outer) {
    const int64_t held = major.bounds[outer] - major.bounds[outer - 1];
    for (size_t inner = 1; inner < minor.bounds.size(); ++inner) {
      joined.bounds.push_back(major.bounds[outer - 1] * minor.extent + held * minor.bounds[inner]);
    }
  }
  return joined;
}

void append_factor(DimLayout& dim, const Factor& factor) {
  if (dim.empty()) {
    if (factor.segment_count() > 1) dim.push_back(whole_factor(1));
    if (factor.is_split() || factor.extent != 1) dim.push_back(factor);
  } else if (!factor.is_split()) {
    dim.back().extent *= factor.extent;
    for (int64_t& bound : dim.back().bounds) bound *= factor.extent;
  } else if (largest_piece(dim.back()) == 1 && dim.back().segment_count() == 1 &&
             factor.segment_count() == 1) {
    dim.back() = join_split_factors(dim.back(), factor);
  } else {
    dim.push_back(factor);
  }
}

// Undoes join_split_factors, with `minor_count` positions on the minor side.
std::optional<std::pair<Factor, Factor>> cut_with_parts(const Factor& factor, int64_t minor_extent,
                                                        int minor_count) {
  const auto parts = cut_parts(factor.parts, minor_count);
  if (!parts) return std::nullopt;
  Factor major{factor.extent / minor_extent, parts->first, {0}};
  Factor minor{minor_extent, parts->second, {}};
  for (auto first = factor.bounds.begin(); first + 1 != factor.bounds.end(); first += minor_count) {
    const int64_t held = first[minor_count] - *first;
    if (held != 0 && held != minor_extent) return std::nullopt;
    major.bounds.push_back(first[minor_count] / minor_extent);
    if (held == 0) continue;
    std::vector<int64_t> inner(first, first + minor_count + 1);
    for (int64_t& bound : inner) bound -= *first;
    if (!minor.bounds.empty() && minor.bounds != inner) return std::nullopt;
    minor.bounds = std::move(inner);
  }
  return std::pair(major, minor);
}

std::optional<std::pair<Factor, Factor>> cut_factor(const Factor& factor, int64_t major_extent) {
  const int64_t minor_extent = factor.extent / major_extent;
  if (std::ranges::all_of(factor.bounds, [&](int64_t at) { return at % minor_extent == 0; })) {
    Factor major{major_extent, factor.parts, factor.bounds};
    for (int64_t& bound : major.bounds) bound /= minor_extent;
    return std::pair(major, whole_factor(minor_extent));
  }
  const int count = factor.segment_count() == 1 ? position_count(factor.parts) : 0;
  for (int minor_count = 2; minor_count < count; ++minor_count) {
    if (count % minor_count != 0) continue;
    if (auto halves = cut_with_parts(factor, minor_extent, minor_count)) return halves;
  }
  return std::nullopt;
}

}  // namespace

int64_t Factor::segment_count() const {
  return is_split() ? (std::ssize(bounds) - 1) / position_count(parts) : 1;
}

Range Factor::held_at(const Coordinate& coordinate) const {
  if (!is_split()) return {0, extent};
  if (segment_count() > 1) fail("a rank holds several ranges of a factor with segments");
  const int position = position_in(parts, coordinate);
  return {bounds[position], bounds[position + 1]};
}

Range chunk(int64_t extent, int count, int index) {
  const int64_t size = (extent + count - 1) / count;
  return {std::min(extent, size * index), std::min(extent, size * (index + 1))};
}

Factor whole_factor(int64_t extent) { return {extent, {}, {}}; }

Factor chunked_factor(int64_t extent, const Parts& parts) {
  Factor factor{extent, simplified(parts), {0, extent}};
  if (!factor.is_split()) return whole_factor(extent);
  for (const AxisPart& part : parts) {
    std::vector<int64_t> finer{0};
    for (size_t piece = 1; piece < factor.bounds.size(); ++piece) {
      const int64_t begin = factor.bounds[piece - 1];
      for (int index = 0; index < part.size; ++index) {
        finer.push_back(begin + chunk(factor.bounds[piece] - begin, part.size, index).end);
      }
    }
    factor.bounds = std::move(finer);
  }
  return factor;
}

Factor sized_factor(const Parts& parts, const std::vector<int64_t>& sizes) {
  if (sizes.empty() || std::ssize(sizes) % position_count(parts) != 0 ||
      std::ranges::min(sizes) < 0) {
    fail("a split over ", position_count(parts), " ranks cannot have the sizes ", bracketed(sizes));
  }
  const int64_t most = position_count(parts) > 1 ? kMostSegments : 1;
  if (std::ssize(sizes) > most * position_count(parts)) {
    fail("a split over ", position_count(parts), " ranks cannot have ", sizes.size(), " sizes");
  }
  Factor factor{0, simplified(parts), {0}};
  for (const int64_t size : sizes) factor.bounds.push_back(factor.extent += size);
  return factor.is_split() ? factor : whole_factor(factor.extent);
}

Factor subdivided(const Factor& factor, const Parts& parts, const Shape& units) {
  // The product of an extent and units can pass 64 bits.
  const __int128_t total = std::accumulate(units.begin(), units.end(), __int128_t{0});
  Shape sizes;
  for (const int64_t size : factor.is_split() ? sizes_of(factor) : Shape{factor.extent}) {
    __int128_t before = 0;
    for (const int64_t own : units) {
      sizes.push_back(static_cast<int64_t>(size * (before + own) / total - size * before / total));
      before += own;
    }
  }
  Parts all = factor.parts;
  all.insert(all.end(), parts.begin(), parts.end());
  return sized_factor(all, sizes);
}

std::vector<int64_t> sizes_of(const Factor& factor) {
  std::vector<int64_t> sizes;
  for (size_t position = 1; position < factor.bounds.size(); ++position) {
    sizes.push_back(factor.bounds[position] - factor.bounds[position - 1]);
  }
  return sizes;
}

DimLayout canonical(const DimLayout& dim) {
  if (extent_of(dim) == 0) return {whole_factor(0)};
  DimLayout result;
  for (const Factor& factor : dim) {
    if (factor.segment_count() == 1) {
      append_factor(result, factor);
      continue;
    }
    for (const Factor& own : with_fewest_segments(factor)) append_factor(result, own);
  }
  if (result.empty()) result.push_back(whole_factor(1));
  return result;
}

DimLayout split_further(const DimLayout& dim, const Parts& parts) {
  DimLayout result = canonical(dim);
  result.back() = subdivided(result.back(), parts, Shape(position_count(parts), 1));
  return result;
}

DimLayout split_before(const DimLayout& dim, const Parts& parts) {
  DimLayout result;
  bool has_ended = false;
  for (const Factor& factor : dim) {
    Parts kept;
    for (const AxisPart& part : factor.parts) {
      has_ended = has_ended || overlap({part}, parts);
      if (!has_ended) kept.push_back(part);
    }
    Factor& coarser = result.emplace_back(Factor{factor.extent, kept});
    const size_t step = position_count(factor.parts) / position_count(kept);
    for (size_t index = 0; !kept.empty() && index < factor.bounds.size(); index += step)
      coarser.bounds.push_back(factor.bounds[index]);
  }
  return canonical(result);
}

int64_t extent_of(const DimLayout& dim) {
  int64_t extent = 1;
  for (const Factor& factor : dim) extent *= factor.extent;
  return extent;
}

int64_t local_extent(const DimLayout& dim, const Coordinate& coordinate) {
  int64_t extent = 1;
  for (const Factor& factor : dim) {
    extent *= factor.is_split() ? size_at(factor, position_in(factor.parts, coordinate),
                                          position_count(factor.parts))
                                : factor.extent;
  }
  return extent;
}

int64_t largest_local_extent(const DimLayout& dim) {
  int64_t extent = 1;
  for (const Factor& factor : dim) extent *= largest_piece(factor);
  return extent;
}

bool has_empty_piece(const DimLayout& dim) {
  return std::ranges::any_of(dim, [](const Factor& factor) {
    return std::ranges::adjacent_find(factor.bounds) != factor.bounds.end();
  });
}

Parts parts_of(const DimLayout& dim) {
  Parts parts;
  for (const Factor& factor : dim) {
    parts.insert(parts.end(), factor.parts.begin(), factor.parts.end());
  }
  return parts;
}

bool is_split(const DimLayout& dim) { return std::ranges::any_of(dim, &Factor::is_split); }

std::vector<Range> runs_of(const DimLayout& dim, const Coordinate& coordinate) {
  std::vector<Range> runs{{0, 1}};
  for (const Factor& factor : dim) {
    const std::vector<Range> held = ranges_at(factor, coordinate);
    if (held.empty()) return {};
    std::vector<Range> finer;
    for (const Range& run : runs) {
      if (held[0].size() == factor.extent) {
        finer.push_back({run.begin * factor.extent, run.end * factor.extent});
        continue;
      }
      for (int64_t index = run.begin; index < run.end; ++index) {
        for (const Range& own : held)
          finer.push_back({index * factor.extent + own.begin, index * factor.extent + own.end});
      }
    }
    runs = std::move(finer);
  }
  return runs;
}

std::optional<std::vector<DimLayout>> unflatten(const DimLayout& dim, const Shape& extents) {
  if (extents.size() == 1) return std::vector<DimLayout>{dim};
  std::vector<DimLayout> result;
  if (!is_split(dim)) {
    for (const int64_t extent : extents) result.push_back({whole_factor(extent)});
    return result;
  }
  if (extents.empty()) return std::nullopt;
  DimLayout rest(dim.rbegin(), dim.rend());
  for (size_t index = 0; index + 1 < extents.size(); ++index) {
    DimLayout taken;
    for (int64_t needed = extents[index]; needed > 1;) {
      if (needed % rest.back().extent == 0) {
        needed /= rest.back().extent;
        taken.push_back(rest.back());
        rest.pop_back();
        continue;
      }
      if (rest.back().extent % needed != 0) return std::nullopt;
      const auto halves = cut_factor(rest.back(), needed);
      if (!halves) return std::nullopt;
      taken.push_back(halves->first);
      rest.back() = halves->second;
      needed = 1;
    }
    result.push_back(canonical(taken));
  }
  result.push_back(canonical(DimLayout(rest.rbegin(), rest.rend())));
  return result;
}

}  // namespace shardwright
