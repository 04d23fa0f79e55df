#include "shardwright/runtime/loss/tracked_tensor.h"

namespace shardwright {
namespace {

c10::DispatchKeySet tracked_keys_for(c10::Device device) {
  return c10::DispatchKeySet({kTrackedKey, c10::computeDispatchKey({}, {}, device)});
}

}  // namespace

TrackedImpl::TrackedImpl(Tracked initial, std::shared_ptr<TrackedUse> use, at::IntArrayRef sizes,
                         at::IntArrayRef strides, caffe2::TypeMeta type, c10::Device device)
    : TensorImpl(tracked_keys_for(device), type, device),
      state(std::move(initial)),
      use_(std::move(use)) {
  set_sizes_and_strides(sizes, strides);
  set_storage_access_should_throw();
  mirror_requires_grad();
  ++use_->live_count;
}

void TrackedImpl::mirror_requires_grad() {
  const bool is_required = state.local.requires_grad() && !is_inference();
  if (is_required != requires_grad()) set_requires_grad(is_required);
}

c10::intrusive_ptr<c10::TensorImpl> TrackedImpl::detached() const {
  const c10::impl::ExcludeDispatchKeyGuard untracked(kTrackedKey);
  TORCH_CHECK(state.kind != Tracked::Kind::kJoined, "a joined value has no `data`");
  Tracked copy = state;
  copy.local = state.local.variable_data();
  copy.value = -1;
  return c10::make_intrusive<TrackedImpl>(std::move(copy), use_, sizes(), strides(), dtype(),
                                          device());
}

c10::intrusive_ptr<c10::TensorImpl> TrackedImpl::shallow_copy_and_detach(
    const c10::VariableVersion& /*version*/, bool /*allow_metadata_change*/) const {
  return detached();
}

c10::intrusive_ptr<c10::TensorImpl> TrackedImpl::shallow_copy_and_detach(
    c10::VariableVersion&& /*version*/, bool /*allow_metadata_change*/) const {
  return detached();
}

void TrackedImpl::release() noexcept {
  if (const std::shared_ptr<TrackedUse> use = std::move(use_)) --use->live_count;
}

void TrackedImpl::release_resources() {
  TensorImpl::release_resources();
  release();
  state = {};
}

}  // namespace shardwright
