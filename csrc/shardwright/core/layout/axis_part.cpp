#include "shardwright/core/layout/axis_part.h"

#include <algorithm>

namespace shardwright {
namespace {

int span_of(const AxisPart& part) { return part.stride * part.size; }

bool share_digits(const AxisPart& first, const AxisPart& second) {
  return first.axis == second.axis && second.stride % span_of(first) != 0 &&
         first.stride % span_of(second) != 0;
}

bool one_divides_other(int first, int second) { return first % second == 0 || second % first == 0; }

}  // namespace

int position_count(const Parts& parts) {
  int count = 1;
  for (const AxisPart& part : parts) count *= part.size;
  return count;
}

int position_in(const Parts& parts, const Coordinate& coordinate) {
  int position = 0;
  for (const AxisPart& part : parts) {
    position = position * part.size + coordinate[part.axis] / part.stride % part.size;
  }
  return position;
}

void move_to(Coordinate& coordinate, const Parts& parts, int position) {
  for (size_t digit = parts.size(); digit-- > 0;) {
    const AxisPart& part = parts[digit];
    int& value = coordinate[part.axis];
    value += (position % part.size - value / part.stride % part.size) * part.stride;
    position /= part.size;
  }
}

bool overlap(const Parts& first, const Parts& second) {
  for (const AxisPart& part : first) {
    for (const AxisPart& other : second) {
      if (share_digits(part, other)) return true;
    }
  }
  return false;
}

Parts simplified(const Parts& parts) {
  Parts result;
  for (const AxisPart& part : parts) {
    if (part.size == 1) continue;
    if (!result.empty() && result.back().axis == part.axis &&
        result.back().stride == span_of(part)) {
      result.back() = {part.axis, result.back().size * part.size, part.stride};
    } else {
      result.push_back(part);
    }
  }
  return result;
}

Parts as_set(Parts parts) {
  std::ranges::sort(parts, {},
                    [](const AxisPart& part) { return std::pair(part.axis, -part.stride); });
  return simplified(parts);
}

std::optional<Parts> without(const Parts& parts, const Parts& removed) {
  Parts remaining = parts;
  for (const AxisPart& hole : removed) {
    Parts next;
    for (const AxisPart& part : remaining) {
      if (!share_digits(part, hole)) {
        next.push_back(part);
        continue;
      }
      const int low = std::max(part.stride, hole.stride);
      const int high = std::min(span_of(part), span_of(hole));
      if (!one_divides_other(part.stride, hole.stride) ||
          !one_divides_other(span_of(part), span_of(hole)) || high % low != 0) {
        return std::nullopt;
      }
      next.push_back({part.axis, span_of(part) / high, high});
      next.push_back({part.axis, low / part.stride, part.stride});
    }
    remaining = simplified(next);
  }
  return as_set(remaining);
}

std::optional<Parts> united(const Parts& first, const Parts& second) {
  std::optional<Parts> result = without(first, second);
  if (!result) return std::nullopt;
  result->insert(result->end(), second.begin(), second.end());
  return as_set(*result);
}

std::optional<Parts> shared(const Parts& first, const Parts& second) {
  const std::optional<Parts> own = without(first, second);
  return own ? without(first, *own) : std::nullopt;
}

bool includes(const Parts& outer, const Parts& inner) {
  const std::optional<Parts> rest = without(inner, outer);
  return rest && rest->empty();
}

std::optional<std::pair<Parts, Parts>> cut_parts(const Parts& parts, int minor_count) {
  Parts major = parts;
  Parts minor;
  while (minor_count > 1) {
    if (major.empty()) return std::nullopt;
    const AxisPart last = major.back();
    if (minor_count % last.size == 0) {
      minor.insert(minor.begin(), last);
      major.pop_back();
      minor_count /= last.size;
    } else if (last.size % minor_count == 0) {
      minor.insert(minor.begin(), {last.axis, minor_count, last.stride});
      major.back() = {last.axis, last.size / minor_count, last.stride * minor_count};
      minor_count = 1;
    } else {
      return std::nullopt;
    }
  }
  return std::pair(major, minor);
}

}  // namespace shardwright
