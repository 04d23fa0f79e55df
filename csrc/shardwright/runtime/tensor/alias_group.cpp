#include "shardwright/runtime/tensor/alias_group.h"

#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "shardwright/runtime/comm/purpose.h"

namespace shardwright {

AliasGroup::AliasGroup(Cut cut)
    : version_(cut.base_alias_group->version_),
      byte_count_(element_count(cut.to_copy->to()->shape()) * cut.copy.element_size()),
      cut_(std::make_unique<Cut>(std::move(cut))),
      base_stamp_(cut_->base_alias_group->stamp()) {}

void AliasGroup::refresh_copy() {
  AliasGroup& base = *cut_->base_alias_group;
  base.before_read();
  if (base.stamp() == base_stamp_) return;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  cut_->copy.copy_(cut_->to_copy->run(cut_->base_local));
  base_stamp_ = base.stamp();
  ++writes_;
}

void AliasGroup::after_write() {
  ++writes_;
  reduced_.reset();
  if (!cut_) return;
  cut_->base_local.copy_(cut_->to_base->run(cut_->copy));
  cut_->base_alias_group->after_write();
  base_stamp_ = cut_->base_alias_group->stamp();
}

bool AliasGroup::is_covered_by(const DistributedImpl& member) const {
  return member.numel() * static_cast<int64_t>(member.itemsize()) == byte_count_ &&
         member.is_non_overlapping_and_dense();
}

at::Tensor AliasGroup::remembered_reduction(const at::Tensor& local) const {
  if (!reduced_.defined() || reduced_stamp_ != stamp() || reduced_.dtype() != local.dtype())
    return {};
  const int64_t offset = local.numel() == 0 ? 0 : local.storage_offset() - reduced_offset_;
  return reduced_.as_strided(local.sizes(), local.strides(), offset);
}

at::Tensor AliasGroup::reduce_and_remember(const DistributedImpl& member, const Move& move) {
  const at::Tensor& local = member.local();
  if (at::Tensor known = remembered_reduction(local); known.defined()) return known;
  // A conjugate view reads the same memory differently from its base.
  if (!is_covered_by(member) || local.is_complex())
    return move.run(local, 0, move.reduction_steps());
  reduced_ = move.run(local.as_strided({local.numel()}, {1}), 0, move.reduction_steps());
  reduced_offset_ = local.storage_offset();
  reduced_stamp_ = stamp();
  return remembered_reduction(local);
}

at::Tensor read_shard(const at::Tensor& tensor, const Move& move, Reduced reduced) {
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl == nullptr) return move.run(tensor);
  if (AliasGroup* alias_group = impl->alias_group_if_any()) alias_group->before_read();
  const PurposeScope purpose({{}, {}, impl->origin()});
  const auto run_from = [&](const at::Tensor& local, size_t first) {
    return move.run(local, first, SIZE_MAX, tensor.is_cpu());
  };
  if (move.reduction_steps() == 0) return run_from(impl->local(), 0);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  AliasGroup& alias_group = *impl->alias_group();
  const at::Tensor known = reduced == Reduced::kRemember
                               ? alias_group.reduce_and_remember(*impl, move)
                               : alias_group.remembered_reduction(impl->local());
  return known.defined() ? run_from(known, move.reduction_steps()) : run_from(impl->local(), 0);
}

at::Tensor read_shard(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                      Reduced reduced) {
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl == nullptr && layout->is_replicated() &&
      tensor.sizes() == at::IntArrayRef(layout->shape()))
    return tensor;
  if (impl != nullptr && &impl->mesh() == &mesh && impl->alias_group_if_any() == nullptr &&
      !impl->layout_if_any() && layout->is_replicated() &&
      tensor.sizes() == at::IntArrayRef(layout->shape())) {
    return impl->local();
  }
  return read_shard(
      tensor,
      *Move::between(layout_of(tensor), impl != nullptr ? impl->mesh() : mesh, layout, mesh),
      reduced);
}

at::Tensor copy_shard(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                      Reduced reduced) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::Tensor shard = read_shard(tensor, mesh, layout, reduced);
  const bool is_fresh = shard.use_count() == 1 && shard.storage().use_count() == 1;
  return is_fresh && shard.is_contiguous() ? shard : shard.clone(at::MemoryFormat::Contiguous);
}

void write_shard(const at::Tensor& tensor, const at::Tensor& shard, const Move& move_back) {
  const at::Tensor& target = local_part_of(tensor);
  if (shard.is_same(target) || shard.is_meta()) return;
  target.copy_(move_back.run(shard));
}

}  // namespace shardwright
