#include "shardwright/core/checkpoint/layout_json.h"

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// [5, 5, 5, 0] becomes [[5, 3], [0, 1]].
Json run_lengths_of(const Shape& values) {
  Json::List runs;
  for (size_t first = 0, end = 0; first < values.size(); first = end) {
    while (end < values.size() && values[end] == values[first]) ++end;
    runs.push_back(Json::list({values[first], static_cast<int64_t>(end - first)}));
  }
  return Json::list(std::move(runs));
}

// There are at most `count` values, whose sum is at most `total`.
Shape from_run_lengths(const Json& runs, int64_t count, int64_t total) {
  Shape values;
  for (const Json& run : runs.items()) {
    const int64_t length = run.item(1).count(count - std::ssize(values));
    const int64_t value = run.item(0).count(total / std::max<int64_t>(length, 1));
    values.insert(values.end(), length, value);
    total -= length * value;
  }
  return values;
}

Json parts_to_json(const Parts& parts) {
  Json::List list;
  list.reserve(parts.size());
  for (const auto& [axis, size, stride] : parts) list.push_back(Json::list({axis, size, stride}));
  return Json::list(std::move(list));
}

Parts parts_from_json(const Json& json, const std::vector<int>& mesh_shape) {
  Parts parts;
  for (const Json& entry : json.items()) {
    const int64_t axis = entry.item(0).count(std::ssize(mesh_shape) - 1);
    const int64_t size = entry.item(1).count(mesh_shape[axis]);
    const int64_t stride = entry.item(2).count(mesh_shape[axis]);
    const AxisPart part{static_cast<int>(axis), static_cast<int>(size), static_cast<int>(stride)};
    if (size * stride == 0 || mesh_shape[axis] % (size * stride) != 0 || overlap(parts, {part}))
      fail("its mesh has no part ", entry.excerpt());
    parts.push_back(part);
  }
  return parts;
}

DimLayout dim_from_json(const Json& json, int64_t extent, const std::vector<int>& mesh_shape) {
  DimLayout dim;
  for (const Json& factor : json.items()) {
    const Parts parts = parts_from_json(factor.member("parts"), mesh_shape);
    dim.push_back(sized_factor(
        parts,
        from_run_lengths(factor.member("sizes"), kMostSegments * position_count(parts), extent)));
    if (dim.back().extent == 0 || extent % dim.back().extent != 0) break;
    extent /= dim.back().extent;
  }
  if (extent != 1 || dim.empty() || dim.back().extent == 0) fail("a layout has another shape");
  return dim;
}

}  // namespace

Json layout_to_json(const Layout& layout) {
  Json::List dims;
  for (const DimLayout& dim : layout.dims()) {
    Json::List factors;
    for (const Factor& factor : dim) {
      const Shape sizes = factor.is_split() ? sizes_of(factor) : Shape{factor.extent};
      factors.push_back(
          Json::object({{"parts", parts_to_json(factor.parts)}, {"sizes", run_lengths_of(sizes)}}));
    }
    dims.push_back(Json::list(std::move(factors)));
  }
  Json::Members members{{"dims", Json::list(std::move(dims))}};
  if (const auto& ragged = layout.ragged()) {
    members.emplace_back("ragged", Json::object({{"parts", parts_to_json({ragged->part})},
                                                 {"dim_count", ragged->dim_count},
                                                 {"units", run_lengths_of(ragged->units)}}));
  }
  return Json::object(std::move(members));
}

LayoutRef layout_from_json(const Json& json, const Shape& shape,
                           const std::vector<int>& mesh_shape) {
  std::vector<DimLayout> dims;
  dims.reserve(shape.size());
  for (const int64_t extent : shape)
    dims.push_back(dim_from_json(json.member("dims").item(dims.size()), extent, mesh_shape));
  std::optional<Ragged> ragged;
  if (const Json* const split = json.find("ragged")) {
    const Parts parts = parts_from_json(split->member("parts"), mesh_shape);
    if (parts.size() != 1) fail("a ragged split has ", parts.size(), " parts");
    ragged = Ragged{parts[0], static_cast<int>(split->member("dim_count").count(INT32_MAX)),
                    from_run_lengths(split->member("units"), parts[0].size, INT64_MAX)};
  }
  return Layout::make(std::move(dims), {}, std::move(ragged));
}

std::vector<int> ints_in(const Json& json) {
  std::vector<int> numbers;
  for (const Json& entry : json.items())
    numbers.push_back(static_cast<int>(entry.count(INT32_MAX)));
  return numbers;
}

}  // namespace shardwright
