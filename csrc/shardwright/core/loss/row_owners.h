#pragma once

#include <optional>

#include "shardwright/core/shape.h"

namespace shardwright {

// Says which micro-batch holds each index of one dimension. Micro-batches are numbered through all
// replicas. It starts as one run for each, and follows the slices and reshapes that a loss makes.
class RowOwners {
 public:
  RowOwners() = default;
  // Micro-batch `i` holds the next `counts[i]` indices.
  static RowOwners consecutive(std::span<const int64_t> counts);

  int64_t size() const { return size_; }
  int64_t count_of(int owner) const;
  std::vector<Range> ranges_of(int owner) const;
  // The owner of index 0, or -1.
  int first() const { return runs_.empty() ? -1 : runs_[0].owner; }

  void append(const RowOwners& other);
  RowOwners sliced(Range range) const;
  // Index `i` appears `times[i]` times.
  RowOwners repeated(std::span<const int64_t> times) const;

  struct Selection;
  // Takes the given indices, in their order. All must lie within the size.
  Selection selected(std::span<const int64_t> indices, int owner) const;

  // The owners of a dimension (outer, this one, inner).
  RowOwners expanded(int64_t outer, int64_t inner) const;
  // The inverse of `expanded`, if the owners depend on the middle factor alone.
  std::optional<RowOwners> of_factor(int64_t outer, int64_t inner) const;

  bool operator==(const RowOwners&) const = default;

 private:
  struct Run {
    int owner = 0;
    int64_t length = 0;
    bool operator==(const Run&) const = default;
  };

  // Neighbouring runs are merged, so that equal owners compare equal.
  void append(Run run);

  std::vector<Run> runs_;
  int64_t size_ = 0;
};

struct RowOwners::Selection {
  RowOwners owners;
  // For each index that the owner gets, its place among those that it had.
  Shape local_indices;
};

}  // namespace shardwright
