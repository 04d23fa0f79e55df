#pragma once

#include "shardwright/core/layout/axis_part.h"
#include "shardwright/core/shape.h"

// Packs gradients into buckets, each of which is summed by one collective.

namespace shardwright {

// A small first bucket gets the network going early.
inline constexpr int64_t kFirstBucketBytes = 1U << 20U;

struct BucketSlot {
  // The ranks that sum it, and a number for its dtype. Both are the same throughout a bucket.
  Parts parts;
  int type = 0;
  int64_t element_size = 4;
  int64_t element_count = 0;
  // Gradients with a label of zero or more share a bucket with those of that label, of any size.
  int label = -1;
  // Whether it may be ready only at the end of a step, and so must not hold up the others.
  bool comes_last = false;
};

struct BucketLayout {
  // Indices into the slots, with the offset of each. Offsets and sizes count elements.
  std::vector<std::pair<size_t, int64_t>> slots;
  int64_t size = 0;
  bool has_padding = false;
};

// Returns the buckets in the order in which they leave. `slots` are in the order in which gradients
// are expected. A bucket closes once it has reached its limit, which is `first_bytes` for the first
// and `bucket_bytes` for the others.
std::vector<BucketLayout> lay_out_buckets(const std::vector<BucketSlot>& slots, int64_t first_bytes,
                                          int64_t bucket_bytes, int64_t alignment);

}  // namespace shardwright
