#include "shardwright/runtime/dispatch/results.h"

#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {

at::Tensor wrap_whole(at::Tensor local, const DeviceMesh& mesh, c10::Device device,
                      const Viewed& viewed) {
  // A sparse result cannot be distributed, and as a plain tensor it counts as replicated.
  if (local.layout() != at::kStrided || local.is_quantized()) return local;
  at::Tensor result = wrap_replicated(std::move(local), mesh, device);
  if (viewed.alias_group != nullptr)
    distributed_impl(result)->become_view_of(*viewed.base, *viewed.alias_group, 0);
  return result;
}

at::Tensor wrap_by_rule(at::Tensor local, const OperatorInfo& info, const Decision& decision,
                        size_t position, const DeviceMesh& mesh, c10::Device device,
                        const Viewed& viewed) {
  const Decision::Output& output = decision.outputs.at(position);
  TORCH_CHECK(local.sizes() == at::IntArrayRef(output.local_sizes), "the rule of ", info.name,
              " expected a shard of ", output.local_sizes, ", not ", local.sizes());
  if (viewed.alias_group == nullptr) local = with_strides(std::move(local), output.local_strides);
  auto result = c10::make_intrusive<DistributedImpl>(
      std::move(local), output.layout->is_replicated() ? nullptr : output.layout, mesh, device,
      *output.skeleton.unsafeGetTensorImpl());
  if (viewed.alias_group != nullptr) {
    const DistributedImpl& base = *viewed.base;
    // Offsets count elements, which are of another size between complex and real.
    const int64_t offset = base.storage_offset() * static_cast<int64_t>(base.itemsize()) /
                           static_cast<int64_t>(result->itemsize());
    result->become_view_of(base, *viewed.alias_group, decision.inputs[0].move ? 0 : offset);
  }
  return at::Tensor(std::move(result));
}

}  // namespace shardwright
