#include "shardwright/core/sharding/buckets.h"

#include <algorithm>

namespace shardwright {

std::vector<BucketLayout> lay_out_buckets(const std::vector<BucketSlot>& slots, int64_t first_bytes,
                                          int64_t bucket_bytes, int64_t alignment) {
  std::vector<BucketLayout> buckets;
  for (const bool last : {false, true}) {
    std::vector<size_t> open;
    for (size_t index = 0; index < slots.size(); ++index) {
      const BucketSlot& slot = slots[index];
      if ((slot.comes_last && slot.label < 0) != last) continue;
      auto found = std::ranges::find_if(open, [&](size_t bucket) {
        const BucketSlot& first = slots[buckets[bucket].slots[0].first];
        return first.label == slot.label && first.type == slot.type &&
               as_set(first.parts) == as_set(slot.parts);
      });
      if (found == open.end()) {
        found = open.insert(found, buckets.size());
        buckets.emplace_back();
      }
      BucketLayout& bucket = buckets[*found];
      const int64_t offset = round_up(bucket.size, alignment);
      bucket.slots.emplace_back(index, offset);
      bucket.has_padding = bucket.has_padding || offset > bucket.size;
      bucket.size = offset + slot.element_count;
      const int64_t limit = *found == 0 ? std::min(first_bytes, bucket_bytes) : bucket_bytes;
      if (slot.label < 0 && bucket.size * slot.element_size >= limit) open.erase(found);
    }
  }
  return buckets;
}

}  // namespace shardwright
