#include "shardwright/core/loss/row_owners.h"

#include <algorithm>
#include <iterator>
#include <numeric>

namespace shardwright {

RowOwners RowOwners::consecutive(std::span<const int64_t> counts) {
  RowOwners owners;
  for (int owner = 0; owner < std::ssize(counts); ++owner) owners.append({owner, counts[owner]});
  return owners;
}

void RowOwners::append(Run run) {
  if (run.length <= 0) return;
  size_ += run.length;
  if (!runs_.empty() && runs_.back().owner == run.owner) {
    runs_.back().length += run.length;
  } else {
    runs_.push_back(run);
  }
}

void RowOwners::append(const RowOwners& other) {
  for (const Run& run : other.runs_) append(run);
}

int64_t RowOwners::count_of(int owner) const {
  int64_t count = 0;
  for (const Run& run : runs_) count += run.owner == owner ? run.length : 0;
  return count;
}

std::vector<Range> RowOwners::ranges_of(int owner) const {
  std::vector<Range> ranges;
  int64_t begin = 0;
  for (const Run& run : runs_) {
    if (run.owner == owner) ranges.push_back({begin, begin + run.length});
    begin += run.length;
  }
  return ranges;
}

RowOwners RowOwners::sliced(Range range) const {
  RowOwners result;
  int64_t begin = 0;
  for (const Run& run : runs_) {
    const int64_t end = begin + run.length;
    result.append({run.owner, std::min(end, range.end) - std::max(begin, range.begin)});
    begin = end;
  }
  return result;
}

RowOwners RowOwners::repeated(std::span<const int64_t> times) const {
  RowOwners result;
  for (const Run& run : runs_) {
    const auto own = times.first(run.length);
    result.append({run.owner, std::reduce(own.begin(), own.end(), int64_t{0})});
    times = times.subspan(run.length);
  }
  return result;
}

RowOwners::Selection RowOwners::selected(std::span<const int64_t> indices, int owner) const {
  Shape begins{0};
  Shape held_before{0};
  for (const Run& run : runs_) {
    begins.push_back(begins.back() + run.length);
    held_before.push_back(held_before.back() + (run.owner == owner ? run.length : 0));
  }
  Selection selection;
  for (const int64_t index : indices) {
    const auto run = std::ranges::upper_bound(begins, index) - begins.begin() - 1;
    selection.owners.append({runs_.at(run).owner, 1});
    if (runs_[run].owner == owner)
      selection.local_indices.push_back(held_before[run] + index - begins[run]);
  }
  return selection;
}

RowOwners RowOwners::expanded(int64_t outer, int64_t inner) const {
  RowOwners result;
  for (int64_t copy = 0; copy < outer; ++copy) {
    for (const Run& run : runs_) result.append({run.owner, run.length * inner});
  }
  return result;
}

std::optional<RowOwners> RowOwners::of_factor(int64_t outer, int64_t inner) const {
  if (outer <= 0 || inner <= 0 || size_ % (outer * inner) != 0) return std::nullopt;
  RowOwners factor;
  const RowOwners period = sliced({0, size_ / outer});
  for (const Run& run : period.runs_) {
    if (run.length % inner != 0) return std::nullopt;
    factor.append({run.owner, run.length / inner});
  }
  if (outer > 1 && factor.expanded(outer, inner) != *this) return std::nullopt;
  return factor;
}

}  // namespace shardwright
