#include "shardwright/runtime/tensor/aliases.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"

namespace shardwright {
namespace {

using torch::autograd::impl::gradient_edge;

at::Tensor with_edge_of(const at::Tensor& original, at::Tensor alias) {
  if (!original.requires_grad() || !at::GradMode::is_enabled()) return alias;
  watch_gradient(original);
  torch::autograd::impl::set_gradient_edge(alias, gradient_edge(original));
  return alias;
}

at::Tensor sharing_writes(const at::Tensor& memory, const c10::TensorImpl& counted) {
  return at::Tensor(
      memory.unsafeGetTensorImpl()->shallow_copy_and_detach(counted.version_counter(), true));
}

bool is_whole_here(const DistributedImpl& impl, const DeviceMesh& mesh) {
  const AliasGroup* alias_group = impl.alias_group_if_any();
  return &impl.mesh() == &mesh && !impl.layout_if_any() && !impl.is_shape_only() &&
         !impl.is_flat_shard() && impl.version_counter().enabled() &&
         !impl.local().is_inference() && (alias_group == nullptr || !alias_group->is_cut());
}

}  // namespace

std::optional<std::vector<at::Tensor>> plain_aliases(const std::vector<at::Tensor>& tensors,
                                                     const DeviceMesh& mesh) {
  if (c10::InferenceMode::is_enabled()) return std::nullopt;
  for (const at::Tensor& tensor : tensors) {
    const DistributedImpl* impl = distributed_impl(tensor);
    if (impl != nullptr && !is_whole_here(*impl, mesh)) return std::nullopt;
  }
  std::vector<at::Tensor> aliases = tensors;
  for (at::Tensor& tensor : aliases) {
    if (const DistributedImpl* impl = distributed_impl(tensor))
      tensor = with_edge_of(tensor, sharing_writes(impl->local(), *impl));
  }
  return aliases;
}

void take_over_writes(const at::Tensor& original, const at::Tensor& alias) {
  if (!alias.grad_fn() || gradient_edge(alias) == gradient_edge(original)) return;
  // The data is there already, so what has saved it since must not see another write.
  c10::VariableVersion version = original.unsafeGetTensorImpl()->version_counter();
  const uint32_t before = version.current_version();
  original.copy_(alias);
  version.set_version(before);
}

at::Tensor replicated_alias(const at::Tensor& plain, const DeviceMesh& mesh) {
  if (distributed_impl(plain) != nullptr || plain.layout() != at::kStrided || plain.is_inference())
    return plain;
  const c10::TensorImpl& counted = *plain.unsafeGetTensorImpl();
  at::Tensor alias = wrap_replicated(sharing_writes(plain, counted), mesh, plain.device());
  alias.unsafeGetTensorImpl()->set_version_counter(counted.version_counter());
  return with_edge_of(plain, std::move(alias));
}

}  // namespace shardwright
