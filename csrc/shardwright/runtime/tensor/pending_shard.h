#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include <atomic>

namespace shardwright {

// The values of a shard that are not in its memory yet. A tensor shares this with its views, and
// whatever reads one of them completes it first.
class PendingShard {
 public:
  PendingShard() = default;
  virtual ~PendingShard() = default;
  PendingShard(const PendingShard&) = delete;
  PendingShard& operator=(const PendingShard&) = delete;

  bool is_complete() const { return is_complete_; }
  // It does nothing the second time.
  virtual void complete() = 0;

 protected:
  std::atomic<bool> is_complete_ = false;
};

// While it lives, operators run plainly. The reader of a pending shard may be under autocast, or be
// a loss that is being followed.
class CompletingShard {
 private:
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
};

// A dense shard that has no memory yet, but can be viewed.
at::Tensor shard_without_memory(at::IntArrayRef sizes, at::IntArrayRef strides,
                                const at::TensorOptions& options);
// Moves the memory of `values`, which nothing else may hold, into such a shard.
void give_values(const at::Tensor& shard, const at::Tensor& values);

}  // namespace shardwright
