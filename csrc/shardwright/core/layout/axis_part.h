#pragma once

#include <optional>
#include <utility>
#include <vector>

namespace shardwright {

// A rank's position on each axis of a mesh.
using Coordinate = std::vector<int>;

// A mesh axis, or one digit of it: a rank's position is `coordinate[axis] / stride % size`.
// An axis of 4 has the major part {size 2, stride 2} and the minor part {size 2, stride 1}.
struct AxisPart {
  int axis = 0;
  int size = 1;
  int stride = 1;

  bool operator==(const AxisPart&) const = default;
};

// Major first, where the order matters.
using Parts = std::vector<AxisPart>;

// How many positions the parts have together, and which of them a rank is at.
int position_count(const Parts& parts);
int position_in(const Parts& parts, const Coordinate& coordinate);
// Changes `coordinate` only within `parts`, so that it is at `position` there.
void move_to(Coordinate& coordinate, const Parts& parts, int position);

// Whether a position in one constrains the position in the other.
bool overlap(const Parts& first, const Parts& second);

// Keeps the order, joins neighbouring digits of one axis and drops parts of size 1.
Parts simplified(const Parts& parts);

// The one spelling of parts whose order does not matter.
Parts as_set(Parts parts);

// Set operations. They give nothing when digits straddle each other, as 2x3 and 3x2 do in 6.
std::optional<Parts> without(const Parts& parts, const Parts& removed);
std::optional<Parts> united(const Parts& first, const Parts& second);
std::optional<Parts> shared(const Parts& first, const Parts& second);
bool includes(const Parts& outer, const Parts& inner);

// Cuts the list in two, so that the second half has `minor_count` positions.
std::optional<std::pair<Parts, Parts>> cut_parts(const Parts& parts, int minor_count);

}  // namespace shardwright
