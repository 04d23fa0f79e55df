#include "shardwright/core/layout/mesh.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr int64_t kMostRanks = 1U << 24U;

int rank_count(const std::vector<int>& shape) {
  if (shape.empty()) fail("a mesh needs at least one axis");
  int64_t count = 1;
  for (const int size : shape) {
    count *= size;
    if (size < 1 || count > kMostRanks) fail("a mesh cannot have the shape ", bracketed(shape));
  }
  return static_cast<int>(count);
}

}  // namespace

Mesh::Mesh(std::vector<int> shape, std::vector<int> ranks, std::vector<std::string> names)
    : shape_(std::move(shape)), ranks_(std::move(ranks)), names_(std::move(names)) {
  if (rank_count(shape_) != size()) {
    fail("a mesh of shape ", bracketed(shape_), " needs ", rank_count(shape_), " ranks, not ",
         size());
  }
  if (!names_.empty() && names_.size() != shape_.size()) {
    fail("a mesh of ", shape_.size(), " axes cannot take the names ", bracketed(names_));
  }
  for (const std::string& name : names_) {
    if (std::ranges::count(names_, name) > 1) fail("two mesh axes are named '", name, "'");
  }
  for (int index = 0; index < size(); ++index) index_by_rank_.emplace_back(ranks_[index], index);
  std::ranges::sort(index_by_rank_);
  const auto repeated = std::ranges::adjacent_find(index_by_rank_, {}, &std::pair<int, int>::first);
  if (repeated != index_by_rank_.end()) fail("rank ", repeated->first, " is in the mesh twice");
  if (index_by_rank_.front().first < 0) fail("a mesh cannot hold a negative rank");
}

Mesh Mesh::of_shape(const std::vector<int>& shape, std::vector<std::string> names) {
  std::vector<int> ranks(rank_count(shape));
  std::iota(ranks.begin(), ranks.end(), 0);
  return {shape, std::move(ranks), std::move(names)};
}

int Mesh::axis_named(const std::string& name) const {
  const auto found = std::ranges::find(names_, name);
  if (found == names_.end()) {
    fail("the mesh has no axis named '", name, "'; its axes are named ", bracketed(names_));
  }
  return static_cast<int>(found - names_.begin());
}

Parts Mesh::all_axes() const {
  Parts parts;
  for (int axis = 0; axis < axis_count(); ++axis) parts.push_back(whole_axis(axis));
  return simplified(parts);
}

Parts Mesh::parts_besides(const Parts& parts) const {
  return without(all_axes(), parts).value_or(Parts{});
}

Coordinate Mesh::coordinate_at(int index) const {
  Coordinate coordinate(shape_.size());
  for (int axis = axis_count() - 1; axis >= 0; --axis) {
    coordinate[axis] = index % shape_[axis];
    index /= shape_[axis];
  }
  return coordinate;
}

std::optional<int> Mesh::index_of(int rank) const {
  if (rank >= 0 && rank < size() && ranks_[rank] == rank) return rank;
  const auto found = std::ranges::lower_bound(index_by_rank_, std::pair(rank, 0));
  if (found == index_by_rank_.end() || found->first != rank) return std::nullopt;
  return found->second;
}

std::optional<Coordinate> Mesh::coordinate_of(int rank) const {
  const std::optional<int> index = index_of(rank);
  if (!index) return std::nullopt;
  return coordinate_at(*index);
}

std::vector<int> Mesh::ranks_along(const Parts& parts, const Coordinate& coordinate) const {
  std::vector<int> members(position_count(parts));
  Coordinate moved = coordinate;
  for (int position = 0; position < std::ssize(members); ++position) {
    move_to(moved, parts, position);
    int index = 0;
    for (int axis = 0; axis < axis_count(); ++axis) index = index * shape_[axis] + moved[axis];
    members[position] = ranks_[index];
  }
  return members;
}

Mesh Mesh::sub_mesh(const std::vector<int>& axes, const Coordinate& coordinate) const {
  Parts parts;
  std::vector<int> shape;
  std::vector<std::string> names;
  for (const int axis : axes) {
    if (axis < 0 || axis >= axis_count() || std::ranges::count(axes, axis) > 1) {
      fail("cannot take the axes ", bracketed(axes), " of a mesh with ", axis_count(), " axes");
    }
    parts.push_back(whole_axis(axis));
    shape.push_back(shape_[axis]);
    if (!names_.empty()) names.push_back(names_[axis]);
  }
  return {std::move(shape), ranks_along(parts, coordinate), std::move(names)};
}

std::string describe_ranks(const std::vector<int>& ranks) {
  constexpr size_t kShortestRange = 5;
  std::vector<std::string> entries;
  for (size_t first = 0; first < ranks.size();) {
    size_t end = first + 1;
    const int stride = end < ranks.size() ? ranks[end] - ranks[first] : 0;
    while (stride > 0 && end < ranks.size() && ranks[end] == ranks[end - 1] + stride) ++end;
    const bool is_range = end - first >= kShortestRange;
    std::string& entry = entries.emplace_back(std::to_string(ranks[first]));
    if (is_range) entry += "-" + std::to_string(ranks[end - 1]);
    if (is_range && stride > 1) entry += " by " + std::to_string(stride);
    first = is_range ? end : first + 1;
  }
  return bracketed(entries);
}

std::string to_string(const Mesh& mesh) {
  std::vector<std::string> axes;
  axes.reserve(mesh.axis_count());
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    axes.push_back(
        concatenate(mesh.names().empty() ? "" : mesh.names()[axis] + "=", mesh.shape()[axis]));
  }
  return concatenate("mesh ", bracketed(axes), " of ranks ", describe_ranks(mesh.ranks()));
}

}  // namespace shardwright
