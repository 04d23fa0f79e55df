#include "shardwright/runtime/sharding/stored_tensor.h"

#include <ATen/Functions.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <fstream>
#include <numeric>

#include "shardwright/core/layout/footprint.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

Footprint footprint_of_stored_box(const StoredBox& box) {
  Footprint::Patch patch;
  for (size_t dim = 0; dim < box.size.size(); ++dim)
    patch.push_back({{box.start.at(dim), box.size[dim], 0}});
  return {{patch}, box.strides, 0, element_count(box.size)};
}

// The same elements, with the dimensions in the order in which the file has them.
Overlap in_file_order(const Overlap& overlap) {
  std::vector<size_t> order(overlap.size.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t dim) { return -overlap.source.strides[dim]; });
  Overlap sorted{{}, {overlap.source.offset, {}}, {overlap.target.offset, {}}};
  for (const size_t dim : order) {
    sorted.size.push_back(overlap.size[dim]);
    sorted.source.strides.push_back(overlap.source.strides[dim]);
    sorted.target.strides.push_back(overlap.target.strides[dim]);
  }
  return sorted;
}

class SliceReader {
 public:
  explicit SliceReader(at::Tensor shard) : shard_(std::move(shard)) {
    // Slices are read straight into place.
    file_.rdbuf()->pubsetbuf(nullptr, 0);
  }

  // Returns the bytes read.
  int64_t read(const StoredBox& box, const Overlap& overlap) {
    // Interleaved columns are read with the gaps between them, and not element by element.
    constexpr int64_t kWidestGap = 3;
    // The dimensions from `outer` on are one read of `span` elements.
    size_t outer = overlap.size.size();
    int64_t span = 1;
    for (; outer > 0 && overlap.source.strides[outer - 1] <= span + kWidestGap; --outer)
      span += (overlap.size[outer - 1] - 1) * overlap.source.strides[outer - 1];
    Shape strides = overlap.source.strides;
    int64_t count = span;
    for (size_t dim = outer; dim-- > 0; count *= overlap.size[dim]) strides[dim] = count;

    const at::Tensor place = shard_.as_strided(overlap.size, overlap.target.strides,
                                               shard_.storage_offset() + overlap.target.offset);
    const bool goes_straight = box.type == shard_.scalar_type() && count == place.numel() &&
                               strides == overlap.target.strides;
    const at::Tensor buffer = goes_straight ? place : at::empty({count}, box.type);
    const int64_t element_size = buffer.element_size();
    for (int64_t stretch = 0; stretch < count / span; ++stretch) {
      int64_t source = overlap.source.offset;
      int64_t rest = stretch;
      for (size_t dim = outer; dim-- > 0; rest /= overlap.size[dim])
        source += rest % overlap.size[dim] * overlap.source.strides[dim];
      read_bytes(box.path, box.offset + source * element_size,
                 static_cast<char*>(buffer.data_ptr()) + stretch * span * element_size,
                 span * element_size);
    }
    if (!goes_straight) place.copy_(buffer.as_strided(overlap.size, strides));
    return count * element_size;
  }

 private:
  void read_bytes(const std::string& path, int64_t offset, char* data, int64_t count) {
    if (path != open_path_) {
      if (file_.is_open()) file_.close();
      file_.open(open_path_ = path, std::ios::binary);
      TORCH_CHECK_VALUE(file_, "cannot open ", path);
    }
    file_.seekg(offset);
    file_.read(data, count);
    TORCH_CHECK_VALUE(file_, path, " ends before its tensors do; download or save it again");
  }

  at::Tensor shard_;
  std::string open_path_;
  std::ifstream file_;
};

}  // namespace

int64_t read_own_slices(const at::Tensor& target, const std::vector<StoredBox>& boxes) {
  const at::NoGradGuard no_grad;
  const DistributedImpl* impl = distributed_impl(target);
  const LayoutRef layout = layout_of(target);
  TORCH_CHECK_VALUE(layout->pending().empty(), "cannot read a file into a pending tensor");
  if (impl != nullptr && !impl->mesh().is_member()) return 0;
  const Footprint own =
      footprint_of(*layout, impl != nullptr ? impl->mesh().coordinate() : Coordinate{});
  const at::Tensor local = impl != nullptr ? to_local(target, impl->mesh(), layout) : target;
  const bool fits = local.is_cpu() && local.is_contiguous();
  const at::Tensor shard = fits ? local : at::empty(local.sizes(), local.scalar_type());
  SliceReader reader(shard);
  int64_t bytes = 0;
  int64_t filled = 0;
  for (const StoredBox& box : boxes) {
    TORCH_CHECK_VALUE(std::ssize(box.size) == target.dim() && box.strides.size() == box.size.size(),
                      "a stored box of ", box.path, " does not have its tensor's dimensions");
    for (const Overlap& overlap : intersect(footprint_of_stored_box(box), own)) {
      bytes += reader.read(box, in_file_order(overlap));
      filled += element_count(overlap.size);
    }
  }
  TORCH_CHECK_VALUE(filled == own.count, "the stored boxes hold ", filled, " of a shard's ",
                    own.count, " elements");
  // Even onto itself, so that the write is counted.
  local.copy_(shard);
  return bytes;
}

}  // namespace shardwright
