#include "shardwright/runtime/tensor/geometry.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Functions.h>

#include <algorithm>
#include <numeric>

namespace shardwright {

at::Tensor make_skeleton(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset,
                         at::ScalarType type) {
  // Views check their extent against the storage's size, and never touch its data. A meta tensor
  // would do too, but some of its kernels are written in Python.
  constexpr int64_t kBoundless = uint64_t{1} << 60U;
  static const auto* const storage =
      new c10::Storage(c10::Storage::use_byte_size_t(), kBoundless, at::DataPtr(nullptr, at::kCPU));
  auto skeleton = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(*storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(type));
  skeleton.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return skeleton;
}

Shape strides_in_order_of(at::IntArrayRef sizes, at::IntArrayRef model_strides) {
  if (sizes.size() != model_strides.size() ||
      std::is_sorted(model_strides.rbegin(), model_strides.rend())) {
    return shardwright::contiguous_strides(sizes);
  }
  std::vector<size_t> minor_first(sizes.size());
  std::iota(minor_first.rbegin(), minor_first.rend(), 0);
  std::ranges::stable_sort(minor_first, {}, [&](size_t dim) { return model_strides[dim]; });
  Shape strides(sizes.size());
  int64_t stride = 1;
  for (const size_t dim : minor_first) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

Shape dense_strides_of(const at::TensorBase& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor.strides().vec();
  const auto strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
  return {strides.begin(), strides.end()};
}

at::Tensor with_strides(at::Tensor tensor, at::IntArrayRef strides) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef actual = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (actual[dim] != strides[dim] && sizes[dim] > 1 && tensor.numel() > 0) {
      return at::empty_strided(sizes, strides, tensor.options()).copy_(tensor);
    }
  }
  return tensor;
}

}  // namespace shardwright
