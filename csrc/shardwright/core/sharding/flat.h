#pragma once

#include <vector>

#include "shardwright/core/layout/layout.h"

namespace shardwright {

// In elements, for the tensors within a flat buffer. Tensor cores need operands that start at a
// multiple of 16 bytes.
inline int64_t flat_alignment(bool is_on_accelerator) { return is_on_accelerator ? 16 : 1; }

// Scalars and empty tensors stay whole on every rank.
inline bool can_be_cut(const Shape& shape) { return !shape.empty() && element_count(shape) > 0; }

// The largest stretch of `shards` that `taken` leaves. A ragged split has only one.
AxisPart free_part_of(const AxisPart& shards, const Parts& taken);

// Lays tensors end to end, and cuts the whole into equal pieces over `shards`; only the last pieces
// can be short. Each tensor's layout gains the ragged split that says which of its elements fall
// into each piece. The tensors need at least one dimension and one element, and nothing pending or
// ragged. Where `shards` splits them already, as it does experts, the rest of it is used. Tensors
// and pieces begin at multiples of `alignment` elements.
//
//   tensors   |----a----|--b--|---c---|
//   ranks     |   0   |   1   |   2   .|
std::vector<LayoutRef> flatten_over(const std::vector<LayoutRef>& layouts, const AxisPart& shards,
                                    int64_t alignment = 1);

struct FlatBuffer {
  std::vector<Range> tensors;
  // Where each rank's piece begins, and where the last ends.
  Shape bounds;
};

// That buffer for the ranks along the ragged split through `coordinate`. Its pieces are equal,
// which lets a backend use its own collectives, unless other axes split the tensors unevenly.
FlatBuffer lay_out_flat(const std::vector<LayoutRef>& flattened, Coordinate coordinate,
                        int64_t alignment = 1);

// The rank of `rank_count` that should do each job, so that their costs come out nearly equal.
std::vector<int> deal_out_jobs(const std::vector<double>& costs, int rank_count);

}  // namespace shardwright
