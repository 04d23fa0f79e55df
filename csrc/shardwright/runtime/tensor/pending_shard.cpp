#include "shardwright/runtime/tensor/pending_shard.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright {

at::Tensor shard_without_memory(at::IntArrayRef sizes, at::IntArrayRef strides,
                                const at::TensorOptions& options) {
  at::Tensor shard = at::empty({0}, options);
  shard.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  // Views check their extent against it.
  shard.storage().set_nbytes(shard.nbytes());
  return shard;
}

void give_values(const at::Tensor& shard, const at::Tensor& values) {
  const at::Tensor laid_out = with_strides(values, shard.strides());
  TORCH_INTERNAL_ASSERT(laid_out.storage_offset() == 0 && laid_out.dtype() == shard.dtype() &&
                        laid_out.sizes() == shard.sizes());
  shard.storage().set_data_ptr_noswap(
      laid_out.storage().set_data_ptr(at::DataPtr(nullptr, laid_out.device())));
}

}  // namespace shardwright
