#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/layout/layout.h"
#include "shardwright/runtime/comm/device_mesh.h"

namespace shardwright {

// PrivateUse1 belongs to device plug-ins, and PyTorch keeps Fake for itself.
constexpr c10::DispatchKey kDistributedKey = c10::DispatchKey::PrivateUse3;
constexpr c10::DispatchKey kDistributedAutogradKey = c10::DispatchKey::AutogradPrivateUse3;

class AliasGroup;
class PendingShard;

// A tensor whose elements lie on the ranks of a mesh. To PyTorch it has the global shape, the real
// device and dtype, and no storage.
class DistributedImpl final : public c10::TensorImpl {
 public:
  // Takes sizes and strides from `geometry`, and the dtype from `local`.
  DistributedImpl(at::Tensor local, LayoutRef layout, const DeviceMesh& mesh, c10::Device device,
                  const c10::TensorImpl& geometry);

  const at::Tensor& local() const {
    if (pending_shard_) [[unlikely]]
      await_pending_shard();
    return local_;
  }
  // Returns the shard without waiting for values that are pending. `pending_shard` is null once
  // none are.
  const at::Tensor& local_so_far() const { return local_; }
  PendingShard* pending_shard() const {
    return pending_shard_ ? incomplete_pending_shard() : nullptr;
  }
  const std::shared_ptr<PendingShard>& pending_shard_if_any() const { return pending_shard_; }
  void set_pending_shard(std::shared_ptr<PendingShard> pending_shard) {
    pending_shard_ = std::move(pending_shard);
  }
  const DeviceMesh& mesh() const { return *mesh_; }

  // Null for a replicated tensor, whose operators then need neither a layout nor a decision.
  const LayoutRef& layout_if_any() const { return layout_; }
  LayoutRef distribution() const { return layout_ ? layout_ : Layout::replicated(sizes()); }

  // True on a rank outside the mesh, and while a graph is captured without weights.
  bool is_shape_only() const { return local_.is_meta() && !is_meta(); }

  // What this tensor shares with its views. Made when it is first needed.
  const std::shared_ptr<AliasGroup>& alias_group() const;
  AliasGroup* alias_group_if_any() const { return alias_group_.get(); }
  void become_view_of(const DistributedImpl& base, std::shared_ptr<AliasGroup> alias_group,
                      int64_t offset);

  // Takes over another tensor's data and shape, as `x.t_()` and `x.data = y` do.
  void rebind(const DistributedImpl& other);

  // Under SHARDWRIGHT_CHECK=1, a hash of how the program made this tensor. Ranks that pass the same
  // tensor to a collective have the same one. Otherwise zero.
  uint64_t origin() const { return origin_; }
  void set_origin(uint64_t origin) { origin_ = origin; }

  // Set on a parameter that a ShardingEngine gathers, and on its views. Computing with the shard
  // itself would mix the data of ranks that each run their own samples.
  bool is_flat_shard() const { return is_flat_shard_; }
  void mark_as_flat_shard() { is_flat_shard_ = true; }

  // Set on a parameter whose gradient a GradientReducer finishes.
  bool gradient_is_deferred() const { return gradient_is_deferred_; }
  void defer_gradient() { gradient_is_deferred_ = true; }

  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(
      const c10::VariableVersion& version, bool allow_metadata_change) const override;
  c10::intrusive_ptr<c10::TensorImpl> shallow_copy_and_detach(
      c10::VariableVersion&& version, bool allow_metadata_change) const override;
  void shallow_copy_from(const c10::intrusive_ptr<c10::TensorImpl>& other) override;
  void release_resources() override;

 protected:
  const char* tensorimpl_type_name() const override;

 private:
  // A conjugated or negated view says so, as its shard does, so that PyTorch resolves it in time.
  void mirror_lazy_signs();
  void await_pending_shard() const;
  PendingShard* incomplete_pending_shard() const;

  at::Tensor local_;
  LayoutRef layout_;
  const DeviceMesh* mesh_;
  mutable std::shared_ptr<AliasGroup> alias_group_;
  std::shared_ptr<PendingShard> pending_shard_;
  uint64_t origin_ = 0;
  bool gradient_is_deferred_ = false;
  bool is_flat_shard_ = false;
};

// While one lives, sharded modules are running, and any use of a flat shard is refused.
class ShardedCompute {
 public:
  ShardedCompute();
  ~ShardedCompute();
  ShardedCompute(const ShardedCompute&) = delete;
  ShardedCompute& operator=(const ShardedCompute&) = delete;

  static bool is_running();
};

// Null for a plain or undefined tensor.
inline DistributedImpl* distributed_impl(const at::TensorBase& tensor) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (!impl->key_set().has_backend(c10::BackendComponent::PrivateUse3Bit)) return nullptr;
  return static_cast<DistributedImpl*>(impl);
}

// A plain tensor is its own.
inline const at::Tensor& local_part_of(const at::Tensor& tensor) {
  const DistributedImpl* impl = distributed_impl(tensor);
  return impl != nullptr ? impl->local() : tensor;
}
const at::Tensor& local_part_of(at::Tensor&& temporary) = delete;

// Fails for a plain tensor.
DistributedImpl& expect_distributed(const at::TensorBase& tensor);

// A plain tensor counts as replicated.
LayoutRef layout_of(const at::TensorBase& tensor);

// Makes a distributed tensor, outside autograd. The shard is copied only if its memory order is not
// that of `strides`, which default to contiguous.
at::Tensor wrap(at::Tensor local, const LayoutRef& layout, const DeviceMesh& mesh,
                c10::Device device, at::OptionalIntArrayRef strides = std::nullopt);
at::Tensor wrap_replicated(at::Tensor local, const DeviceMesh& mesh, c10::Device device);

}  // namespace shardwright
