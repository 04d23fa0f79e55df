#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwright/core/layout/axis_part.h"

namespace shardwright {

// Ranks arranged on a grid, in row-major order. Any distinct ranks will do, in any order.
class Mesh {
 public:
  // `names` is empty, or has one name for each axis.
  Mesh(std::vector<int> shape, std::vector<int> ranks, std::vector<std::string> names = {});

  // The mesh of ranks 0, 1, 2 and so on.
  static Mesh of_shape(const std::vector<int>& shape, std::vector<std::string> names = {});

  const std::vector<int>& shape() const { return shape_; }
  const std::vector<int>& ranks() const { return ranks_; }
  const std::vector<std::string>& names() const { return names_; }
  int axis_count() const { return static_cast<int>(shape_.size()); }
  int size() const { return static_cast<int>(ranks_.size()); }

  int axis_named(const std::string& name) const;
  AxisPart whole_axis(int axis) const { return {axis, shape_[axis], 1}; }
  Parts all_axes() const;
  // The rest of the mesh. `parts` must fit it, and not overlap each other.
  Parts parts_besides(const Parts& parts) const;

  // `index` counts into `ranks()`.
  Coordinate coordinate_at(int index) const;
  std::optional<int> index_of(int rank) const;
  std::optional<Coordinate> coordinate_of(int rank) const;

  // The ranks that differ from `coordinate` only within `parts`, by their position there.
  std::vector<int> ranks_along(const Parts& parts, const Coordinate& coordinate) const;

  // The slice through `coordinate` that keeps `axes`, in the order given.
  Mesh sub_mesh(const std::vector<int>& axes, const Coordinate& coordinate) const;

  // Whether a layout means the same on both. Names do not matter.
  bool same_grid(const Mesh& other) const {
    return this == &other || (shape_ == other.shape_ && ranks_ == other.ranks_);
  }
  bool operator==(const Mesh& other) const { return same_grid(other) && names_ == other.names_; }

 private:
  std::vector<int> shape_;
  std::vector<int> ranks_;
  std::vector<std::string> names_;
  std::vector<std::pair<int, int>> index_by_rank_;
};

// "[0, 1, 4-11]"
std::string describe_ranks(const std::vector<int>& ranks);
std::string to_string(const Mesh& mesh);

}  // namespace shardwright
