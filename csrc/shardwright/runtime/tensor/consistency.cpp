#include "shardwright/runtime/tensor/consistency.h"

#include <ATen/Functions.h>

#include <iomanip>

#include "shardwright/core/error.h"
#include "shardwright/runtime/tensor/digest.h"

namespace shardwright {
namespace {

uint64_t hash_shape(uint64_t hash, at::IntArrayRef shape) {
  for (const int64_t extent : shape) hash = mix_hash(hash, extent);
  return hash;
}

}  // namespace

uint64_t fingerprint(const at::Tensor& plain) {
  const uint64_t hash = hash_shape(static_cast<uint64_t>(plain.scalar_type()), plain.sizes());
  if (!has_readable_elements(plain)) return hash;
  ElementDigest digest;
  digest.add(plain.detach().cpu());
  return mix_hash(hash, digest.on_host());
}

std::string describe_plain(const at::Tensor& plain) {
  std::string text =
      concatenate("a plain ", plain.scalar_type(), " tensor of shape ", plain.sizes());
  if (!has_readable_elements(plain) || plain.is_complex()) return text;
  const auto sum = plain.detach().cpu().to(at::kDouble).sum().item<double>();
  if (plain.unsafeGetTensorImpl()->is_wrapped_number())
    return concatenate(std::setprecision(17), "the number ", sum);
  return concatenate(std::setprecision(17), text, " that sums to ", sum);
}

void expect_replicated(const at::Tensor& plain, const DeviceMesh& mesh, const Parts& parts,
                       const std::string& use) {
  const Parts compared = without(parts, mesh.independent_parts()).value_or(Parts{});
  if (compared.empty() || !mesh.is_member()) return;
  mesh.group_along(compared).expect_same(
      hash_bytes(fingerprint(plain), use), use + " with " + describe_plain(plain),
      "a plain tensor counts as replicated, but ranks differ", mesh.device());
}

void number_new_tensor(const at::Tensor& tensor) {
  static std::mutex mutex;
  static auto* const counts = new std::map<std::pair<const DeviceMesh*, uint64_t>, uint64_t>();
  DistributedImpl& impl = expect_distributed(tensor);
  const uint64_t shape = hash_shape(1, tensor.sizes());
  // Replicas make different numbers of tensors during a step, which must not shift later ones.
  const uint64_t series = mix_hash(shape, impl.mesh().independent_parts().size());
  const std::scoped_lock lock(mutex);
  impl.set_origin(mix_hash(series, ++(*counts)[{&impl.mesh(), series}]));
}

}  // namespace shardwright
