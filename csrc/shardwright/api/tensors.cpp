#include "shardwright/api/internals.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright::api {
namespace {

shardwright::Placements inner_placements(const Placements& placements) {
  shardwright::Placements inner;
  for (const auto& placement : placements) {
    if (const auto* shard = std::get_if<Shard>(&placement)) {
      inner.emplace_back(shardwright::Shard{shard->dim});
    } else if (std::holds_alternative<Partial>(placement)) {
      inner.emplace_back(shardwright::Partial{});
    } else {
      inner.emplace_back(shardwright::Replicate{});
    }
  }
  return inner;
}

LayoutRef layout_for(const at::Tensor& tensor, const Mesh& mesh, const Placements& placements) {
  return layout_from(inner_placements(placements), Internals::of(mesh).grid(), tensor.sizes());
}

}  // namespace

bool is_dtensor(const at::Tensor& tensor) { return distributed_impl(tensor) != nullptr; }

at::Tensor distribute_tensor(const at::Tensor& tensor, const Mesh& mesh,
                             const Placements& placements) {
  const PurposeScope purpose({"distribute_tensor"});
  return distribute(tensor, Internals::of(mesh), layout_for(tensor, mesh, placements), 0);
}

at::Tensor from_local(const at::Tensor& local, const Mesh& mesh, const Placements& placements) {
  const PurposeScope purpose({"from_local"});
  const DeviceMesh& own = Internals::of(mesh);
  return shardwright::from_local(local, own,
                                 layout_of_shards(local, own, inner_placements(placements)));
}

at::Tensor redistribute(const at::Tensor& tensor, const Mesh& mesh, const Placements& placements) {
  const PurposeScope purpose({"redistribute"});
  return shardwright::redistribute(tensor, Internals::of(mesh),
                                   layout_for(tensor, mesh, placements));
}

at::Tensor to_local(const at::Tensor& tensor) {
  const DistributedImpl* impl = distributed_impl(tensor);
  return impl != nullptr ? shardwright::to_local(tensor, impl->mesh(), impl->distribution())
                         : tensor;
}

at::Tensor full_tensor(const at::Tensor& tensor) {
  const PurposeScope purpose({"full_tensor"});
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl == nullptr) return tensor;
  return shardwright::to_local(tensor, impl->mesh(), Layout::replicated(tensor.sizes()));
}

}  // namespace shardwright::api
