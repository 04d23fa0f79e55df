#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/runtime/comm/device_mesh.h"

// Two ways to sum many gradients with few collectives, while the backward pass goes on.

namespace shardwright {

// A parameter's index, and its summed gradient shard.
using Summed = std::vector<std::pair<size_t, at::Tensor>>;

// Sums gradients for ranks that run one program, and so see the same gradients in the same order. A
// bucket leaves as soon as it is full.
class ArrivalBuckets {
 public:
  ArrivalBuckets(const DeviceMesh& mesh, int64_t bucket_bytes)
      : mesh_(mesh), bucket_bytes_(bucket_bytes) {}

  // Gradients with a `label` of zero or more share a bucket with those of that label, of any size.
  void add(size_t parameter, at::Tensor shard, const Parts& parts, int label);
  Summed finish();
  void clear();

 private:
  struct Bucket {
    Parts parts;
    int label = -1;
    Summed shards;
    int64_t bytes = 0;
  };

  void launch(Bucket& bucket);

  const DeviceMesh& mesh_;
  int64_t bucket_bytes_;
  std::vector<Bucket> open_;
  std::vector<Wait> waits_;
  Summed launched_;
};

// Sums gradients for replicas that each run their own program, and may use different parameters.
// Buckets are laid out in advance and leave in that order, so replicas cannot get out of step.
class FixedBuckets {
 public:
  struct Slot {
    size_t parameter = 0;
    // What it is summed over: all replicas, or for an expert those that have a copy of it.
    Parts parts;
    Shape shape;
    at::TensorOptions options;
    // As for ArrivalBuckets.
    int label = -1;
    // Its gradient may be ready only at the end, so it must not hold up the others.
    bool comes_last = false;
  };

  // `slots` are in the order in which gradients are expected. Without `leave_early`, buckets wait
  // for `launch_rest`.
  FixedBuckets(const DeviceMesh& mesh, const std::vector<Slot>& slots, int64_t bucket_bytes,
               bool leave_early);

  void add(size_t parameter, const at::Tensor& shard);
  // Starts the sums that have not left yet, with zeros for what is missing.
  void launch_rest();
  // Sets this rank's flags, by parameter. The replicas join them before `finish`.
  enum Flag : uint8_t { kIsUsed = 1, kIsLate = 2 };
  void write_flags(std::span<uint8_t> flags) const;
  // Returns the sums, without the parameters that no replica used.
  Summed finish(std::span<const uint8_t> joined_flags);
  void wait() const;
  void clear();

 private:
  struct Place {
    size_t bucket = 0;
    int64_t offset = 0;
    Shape shape;
    bool is_filled = false;
    // What arrived after the bucket had left, as under reentrant checkpointing.
    at::Tensor late;
  };
  struct Bucket {
    const Group* group = nullptr;
    at::TensorOptions options;
    int64_t size = 0;
    bool has_padding = false;
    size_t place_count = 0;
    size_t filled_count = 0;
    at::Tensor buffer;
  };

  at::Tensor window(const Place& place);

  bool leave_early_;
  std::map<size_t, Place> places_;
  std::vector<Bucket> buckets_;
  // One for each bucket that has left.
  std::vector<Wait> waits_;
};

}  // namespace shardwright
