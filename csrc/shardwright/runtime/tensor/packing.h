#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/layout/footprint.h"

// Copies between contiguous shards and flat messages. A message that is one stretch of its shard is
// a view of it, and takes no copy.

namespace shardwright {

using Overlaps = std::vector<Overlap>;

void copy_overlaps(const at::Tensor& target, const at::Tensor& source, const Overlaps& overlaps);

// Where a message lies in the shard of one side, if it is one stretch there.
std::optional<Range> stretch_of(const Overlaps& overlaps, Window Overlap::* side);
at::Tensor view_of_stretch(const at::Tensor& shard, Range stretch);

int64_t count_of(const Overlaps& overlaps);
void pack_into(const at::Tensor& message, const at::Tensor& source, const Overlaps& overlaps);
at::Tensor packed(const at::Tensor& source, const Overlaps& overlaps);
void unpack(const at::Tensor& target, const at::Tensor& message, const Overlaps& overlaps);

}  // namespace shardwright
