#include "shardwright/runtime/parallel/buckets.h"

#include <ATen/Functions.h>

#include <algorithm>

#include "shardwright/core/sharding/buckets.h"
#include "shardwright/runtime/comm/buffers.h"

namespace shardwright {
namespace {

// Padding is summed with the rest, so it must hold numbers.
at::Tensor new_bucket(int64_t count, bool has_padding, const at::TensorOptions& options) {
  return has_padding ? at::zeros({count}, options) : at::empty({count}, options);
}

}  // namespace

void ArrivalBuckets::add(size_t parameter, at::Tensor shard, const Parts& parts, int label) {
  auto bucket = std::ranges::find_if(open_, [&](const Bucket& open) {
    return open.parts == parts && open.label == label &&
           open.shards[0].second.dtype() == shard.dtype();
  });
  if (bucket == open_.end()) bucket = open_.insert(bucket, {parts, label, {}, 0});
  bucket->bytes += shard.numel() * shard.element_size();
  bucket->shards.emplace_back(parameter, std::move(shard));
  if (label >= 0 || bucket->bytes < bucket_bytes_) return;
  launch(*bucket);
  open_.erase(bucket);
}

void ArrivalBuckets::launch(Bucket& bucket) {
  const at::Tensor& first = bucket.shards[0].second;
  const int64_t alignment = flat_alignment_on(first.device());
  int64_t count = 0;
  for (const auto& [parameter, shard] : bucket.shards)
    count = round_up(count, alignment) + shard.numel();
  const at::Tensor buffer =
      new_bucket(count, count * first.element_size() > bucket.bytes, first.options());
  int64_t offset = 0;
  for (const auto& [parameter, shard] : bucket.shards) {
    launched_.emplace_back(
        parameter, buffer.narrow(0, offset, shard.numel()).view(shard.sizes()).copy_(shard));
    offset = round_up(offset + shard.numel(), alignment);
  }
  waits_.push_back(mesh_.group_along(bucket.parts).start_sum(buffer));
}

Summed ArrivalBuckets::finish() {
  for (Bucket& bucket : open_) launch(bucket);
  for (const Wait& wait : waits_) wait();
  Summed summed = std::move(launched_);
  clear();
  return summed;
}

void ArrivalBuckets::clear() {
  open_.clear();
  waits_.clear();
  launched_.clear();
}

FixedBuckets::FixedBuckets(const DeviceMesh& mesh, const std::vector<Slot>& slots,
                           int64_t bucket_bytes, bool leave_early)
    : leave_early_(leave_early) {
  std::vector<BucketSlot> plain;
  plain.reserve(slots.size());
  for (const Slot& slot : slots) {
    const at::ScalarType type = slot.options.dtype().toScalarType();
    plain.push_back({slot.parts, static_cast<int>(type),
                     static_cast<int64_t>(c10::elementSize(type)), element_count(slot.shape),
                     slot.label, slot.comes_last});
  }
  for (const BucketLayout& layout :
       lay_out_buckets(plain, kFirstBucketBytes, bucket_bytes, flat_alignment_on(mesh.device()))) {
    for (const auto& [index, offset] : layout.slots)
      places_[slots[index].parameter] = {buckets_.size(), offset, slots[index].shape, false, {}};
    const Slot& first = slots[layout.slots[0].first];
    buckets_.push_back({&mesh.group_along(first.parts), first.options, layout.size,
                        layout.has_padding, layout.slots.size()});
  }
}

at::Tensor FixedBuckets::window(const Place& place) {
  Bucket& bucket = buckets_[place.bucket];
  // The last step's gradients are views of the buffer. It is reused once they are gone.
  if (bucket.filled_count == 0 &&
      (!bucket.buffer.defined() || bucket.buffer.storage().use_count() > 1)) {
    bucket.buffer = new_bucket(bucket.size, bucket.has_padding, bucket.options);
  }
  return bucket.buffer.as_strided(place.shape, contiguous_strides(place.shape), place.offset);
}

void FixedBuckets::add(size_t parameter, const at::Tensor& shard) {
  Place& place = places_.at(parameter);
  if (place.bucket < waits_.size()) {
    place.late = place.late.defined()
                     ? place.late.add_(shard)
                     : at::empty(place.shape, buckets_[place.bucket].options).copy_(shard);
    return;
  }
  if (place.is_filled) {
    window(place).add_(shard);
    return;
  }
  window(place).copy_(shard);
  place.is_filled = true;
  ++buckets_[place.bucket].filled_count;
  while (leave_early_ && waits_.size() < buckets_.size()) {
    const Bucket& next = buckets_[waits_.size()];
    if (next.filled_count < next.place_count) break;
    waits_.push_back(next.group->start_sum(next.buffer));
  }
}

void FixedBuckets::launch_rest() {
  for (const auto& [parameter, place] : places_) {
    if (place.is_filled || place.bucket < waits_.size()) continue;
    window(place).zero_();
    ++buckets_[place.bucket].filled_count;
  }
  for (const Bucket& bucket : std::span(buckets_).subspan(waits_.size()))
    waits_.push_back(bucket.group->start_sum(bucket.buffer));
}

void FixedBuckets::write_flags(std::span<uint8_t> flags) const {
  for (const auto& [parameter, place] : places_) {
    if (place.is_filled) flags[parameter] |= kIsUsed;
    if (place.late.defined()) flags[parameter] |= kIsLate;
  }
}

void FixedBuckets::wait() const {
  for (const Wait& wait : waits_) wait();
}

Summed FixedBuckets::finish(std::span<const uint8_t> joined_flags) {
  wait();
  Summed summed;
  for (const auto& [parameter, place] : places_) {
    const at::Tensor sum = window(place);
    if ((joined_flags[parameter] & kIsLate) != 0) {
      sum.add_(buckets_[place.bucket].group->all_reduce(
          place.late.defined() ? place.late : at::zeros_like(sum), ReduceOp::kSum));
    }
    if ((joined_flags[parameter] & kIsUsed) != 0) summed.emplace_back(parameter, sum);
  }
  clear();
  return summed;
}

void FixedBuckets::clear() {
  waits_.clear();
  for (Bucket& bucket : buckets_) bucket.filled_count = 0;
  for (auto& [parameter, place] : places_) {
    place.is_filled = false;
    place.late.reset();
  }
}

}  // namespace shardwright
