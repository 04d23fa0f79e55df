#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/loss/row_owners.h"

namespace shardwright {

// It lies above autograd and autocast, and PyTorch registers nothing for it.
constexpr c10::DispatchKey kTrackedKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

// What one micro-batch knows of a value of the whole batch.
struct Tracked {
  enum class Kind : uint8_t {
    // It has some of the entries along `dim`.
    kRows,
    // It has one term of a sum over all micro-batches.
    kSum,
    // It has only the shape, and the value is on the tape.
    kJoined,
  };
  // Shared by a tensor and its views.
  struct Memory {
    bool is_read_only = false;
    bool whole_is_stale = false;
  };

  Kind kind = Kind::kRows;
  at::Tensor local;
  int64_t dim = 0;
  RowOwners owners;
  // All rows, for a small value that follows from the batch alone.
  at::Tensor whole;
  // A sum that has one is still to be divided by the sum of these.
  at::Tensor divisor;
  // Its place on the tape, if it has one.
  int value = -1;
  std::shared_ptr<Memory> memory = std::make_shared<Memory>();

  bool has_whole() const { return whole.defined() && !memory->whole_is_stale; }
};

// Counts the tracked tensors of one micro-batch, which may outlive their tracker.
struct TrackedUse {
  int64_t live_count = 0;
};

// A tensor with the whole batch's shape and no storage. Its operators run on `Tracked::local`, and
// autograd sees only those.
class TrackedImpl final : public c10::TensorImpl {
 public:
  TrackedImpl(Tracked initial, std::shared_ptr<TrackedUse> use, at::IntArrayRef sizes,
              at::IntArrayRef strides, caffe2::TypeMeta type, c10::Device device);
  ~TrackedImpl() override { release(); }
  TrackedImpl(const TrackedImpl&) = delete;
  TrackedImpl& operator=(const TrackedImpl&) = delete;

  Tracked state;

  const TrackedUse* use() const { return use_.get(); }
  // Makes it require a gradient exactly if its local tensor does.
  void mirror_requires_grad();

  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(
      const c10::VariableVersion& version, bool allow_metadata_change) const override;
  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(
      c10::VariableVersion&& version, bool allow_metadata_change) const override;
  void release_resources() override;

 private:
  void release() noexcept;
  c10::intrusive_ptr<c10::TensorImpl> detached() const;

  std::shared_ptr<TrackedUse> use_;
};

// Null for any other tensor.
inline TrackedImpl* tracked_impl(const at::TensorBase& tensor) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  return impl->key_set().has(kTrackedKey) ? static_cast<TrackedImpl*>(impl) : nullptr;
}

inline Tracked* state_of(const at::TensorBase& tensor) {
  TrackedImpl* impl = tracked_impl(tensor);
  return impl != nullptr ? &impl->state : nullptr;
}

inline bool is_kind(const at::TensorBase& tensor, Tracked::Kind kind) {
  const Tracked* state = state_of(tensor);
  return state != nullptr && state->kind == kind;
}

}  // namespace shardwright
