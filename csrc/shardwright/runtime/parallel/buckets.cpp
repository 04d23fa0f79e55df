#include "shardwright/runtime/parallel/buckets.h"

#include <ATen/Functions.h>

#include <algorithm>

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
  // A small first bucket gets the network going early.
  constexpr int64_t kFirstBucketBytes = 1U << 20U;
  for (const bool last : {false, true}) {
    std::map<std::tuple<const Group*, at::ScalarType, int>, size_t> open;
    for (const Slot& slot : slots) {
      if ((slot.comes_last && slot.label < 0) != last) continue;
      const Group* const group = &mesh.group_along(slot.parts);
      const auto [entry, is_new] = open.try_emplace(
          {group, slot.options.dtype().toScalarType(), slot.label}, buckets_.size());
      if (is_new) buckets_.push_back({group, slot.options});
      const size_t index = entry->second;
      Bucket& bucket = buckets_[index];
      const int64_t offset = round_up(bucket.size, flat_alignment_on(slot.options.device()));
      bucket.has_padding = bucket.has_padding || offset > bucket.size;
      places_[slot.parameter] = {index, offset, slot.shape, false, {}};
      bucket.size = offset + element_count(slot.shape);
      ++bucket.place_count;
      const int64_t limit = index == 0 ? std::min(kFirstBucketBytes, bucket_bytes) : bucket_bytes;
      const auto element_size = static_cast<int64_t>(slot.options.dtype().itemsize());
      if (slot.label < 0 && bucket.size * element_size >= limit) open.erase(entry);
    }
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
