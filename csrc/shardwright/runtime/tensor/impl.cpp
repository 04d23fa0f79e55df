#include "shardwright/runtime/tensor/impl.h"

#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/geometry.h"
#include "shardwright/runtime/tensor/pending_shard.h"

namespace shardwright {
namespace {

std::atomic<int> sharded_compute_count = 0;

c10::DispatchKeySet keys_for(c10::Device device) {
  const c10::BackendComponent backend =
      device.is_cpu() ? c10::BackendComponent::CPUBit
                      : c10::toBackendComponent(c10::computeDispatchKey({}, {}, device));
  return c10::DispatchKeySet(kDistributedKey) | c10::getAutocastRelatedKeySetFromBackend(backend);
}

}  // namespace

DistributedImpl::DistributedImpl(at::Tensor local, LayoutRef layout, const DeviceMesh& mesh,
                                 c10::Device device, const c10::TensorImpl& geometry)
    : TensorImpl(keys_for(device), local.dtype(), device),
      local_(std::move(local)),
      layout_(std::move(layout)),
      mesh_(&mesh) {
  copy_generic_tensor_metadata(&geometry, this);
  data_type_ = local_.dtype();
  device_opt_ = device;
  set_storage_access_should_throw();
  mirror_lazy_signs();
}

void DistributedImpl::mirror_lazy_signs() {
  constexpr c10::DispatchKeySet kSigns({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
  key_set_ = (key_set_ - kSigns) | (local_.key_set() & kSigns);
}

void DistributedImpl::await_pending_shard() const { pending_shard_->complete(); }

PendingShard* DistributedImpl::incomplete_pending_shard() const {
  return pending_shard_->is_complete() ? nullptr : pending_shard_.get();
}

const std::shared_ptr<AliasGroup>& DistributedImpl::alias_group() const {
  if (!alias_group_) {
    const int64_t bytes = numel() * static_cast<int64_t>(itemsize());
    alias_group_ = std::make_shared<AliasGroup>(version_counter(),
                                                is_non_overlapping_and_dense() ? bytes : -1);
  }
  return alias_group_;
}

void DistributedImpl::become_view_of(const DistributedImpl& base,
                                     std::shared_ptr<AliasGroup> alias_group, int64_t offset) {
  // A view is an inference tensor exactly if its base is, whichever mode it is made in.
  key_set_ = base.key_set_;
  mirror_lazy_signs();
  version_counter_ =
      base.version_counter_.enabled() ? c10::VariableVersion(0) : base.version_counter_;
  alias_group_ = std::move(alias_group);
  pending_shard_ = base.pending_shard_;
  is_flat_shard_ = base.is_flat_shard_;
  storage_offset_ += offset;
}

void DistributedImpl::rebind(const DistributedImpl& other) {
  copy_generic_tensor_metadata(&other, this);
  set_storage_access_should_throw();
  alias_group_ = other.alias_group();
  local_ = other.local();
  pending_shard_.reset();
  layout_ = other.layout_;
  mesh_ = other.mesh_;
  origin_ = other.origin_;
  mirror_lazy_signs();
}

c10::intrusive_ptr<c10::TensorImpl> DistributedImpl::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_metadata_change) const {
  auto copy = c10::make_intrusive<DistributedImpl>(local_, layout_, *mesh_, device(), *this);
  copy_tensor_metadata(this, copy.get(), version, allow_metadata_change);
  copy->alias_group_ = alias_group();
  copy->pending_shard_ = pending_shard_;
  copy->origin_ = origin_;
  copy->is_flat_shard_ = is_flat_shard_;
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> DistributedImpl::shallow_copy_and_detach(
    c10::VariableVersion&& version, bool allow_metadata_change) const {
  const c10::VariableVersion taken = std::move(version);
  return shallow_copy_and_detach(taken, allow_metadata_change);
}

void DistributedImpl::shallow_copy_from(const c10::intrusive_ptr<c10::TensorImpl>& other) {
  rebind(expect_distributed(at::TensorBase(other)));
}

void DistributedImpl::release_resources() {
  TensorImpl::release_resources();
  local_.reset();
  alias_group_.reset();
  pending_shard_.reset();
}

const char* DistributedImpl::tensorimpl_type_name() const {
  return "a distributed tensor; take its to_local() or full_tensor() first";
}

ShardedCompute::ShardedCompute() { ++sharded_compute_count; }
ShardedCompute::~ShardedCompute() { --sharded_compute_count; }
bool ShardedCompute::is_running() { return sharded_compute_count > 0; }

DistributedImpl& expect_distributed(const at::TensorBase& tensor) {
  DistributedImpl* impl = distributed_impl(tensor);
  TORCH_CHECK_TYPE(impl != nullptr, "expected a distributed tensor, but this one is plain");
  return *impl;
}

LayoutRef layout_of(const at::TensorBase& tensor) {
  const DistributedImpl* impl = distributed_impl(tensor);
  return impl != nullptr ? impl->distribution() : Layout::replicated(tensor.sizes());
}

at::Tensor wrap(at::Tensor local, const LayoutRef& layout, const DeviceMesh& mesh,
                c10::Device device, at::OptionalIntArrayRef strides) {
  const at::Tensor skeleton =
      make_skeleton(layout->shape(), strides ? *strides : contiguous_strides(layout->shape()));
  const Shape local_strides = strides_in_order_of(local.sizes(), skeleton.strides());
  return at::detail::make_tensor<DistributedImpl>(with_strides(std::move(local), local_strides),
                                                  layout->is_replicated() ? nullptr : layout, mesh,
                                                  device, *skeleton.unsafeGetTensorImpl());
}

at::Tensor wrap_replicated(at::Tensor local, const DeviceMesh& mesh, c10::Device device) {
  const c10::TensorImpl& geometry = *local.unsafeGetTensorImpl();
  return at::detail::make_tensor<DistributedImpl>(std::move(local), nullptr, mesh, device,
                                                  geometry);
}

}  // namespace shardwright
