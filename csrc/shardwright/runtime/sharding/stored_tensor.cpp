#include "shardwright/runtime/sharding/stored_tensor.h"

#include <ATen/Functions.h>

#include <fstream>

#include "shardwright/core/layout/footprint.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

class SliceReader {
 public:
  SliceReader(const StoredTensor& stored, int64_t count, const at::Tensor& shard)
      : stored_(stored),
        piece_size_(count / std::ssize(stored.pieces)),
        shard_(static_cast<char*>(shard.data_ptr())),
        element_size_(shard.element_size()) {
    // Slices are read straight into place.
    file_.rdbuf()->pubsetbuf(nullptr, 0);
  }

  void read(const Overlap& overlap, size_t dim, int64_t source, int64_t target) {
    const size_t dim_count = overlap.size.size();
    const bool is_stretch = dim + 1 == dim_count && overlap.source.strides[dim] == 1 &&
                            overlap.target.strides[dim] == 1;
    if (dim == dim_count || is_stretch) {
      read_stretch(source, target, is_stretch ? overlap.size[dim] : 1);
      return;
    }
    for (int64_t index = 0; index < overlap.size[dim]; ++index) {
      read(overlap, dim + 1, source + index * overlap.source.strides[dim],
           target + index * overlap.target.strides[dim]);
    }
  }

 private:
  void read_stretch(int64_t source, int64_t target, int64_t count) {
    while (count > 0) {
      const auto& [path, offset] = stored_.pieces.at(source / piece_size_);
      if (path != open_path_) {
        if (file_.is_open()) file_.close();
        file_.open(open_path_ = path, std::ios::binary);
        TORCH_CHECK_VALUE(file_, "cannot open ", path);
      }
      const int64_t own = std::min(count, piece_size_ - source % piece_size_);
      file_.seekg(offset + source % piece_size_ * element_size_);
      file_.read(shard_ + target * element_size_, own * element_size_);
      TORCH_CHECK_VALUE(file_, path, " ends before its tensors do; download or save it again");
      source += own;
      target += own;
      count -= own;
    }
  }

  const StoredTensor& stored_;
  int64_t piece_size_;
  std::string open_path_;
  std::ifstream file_;
  char* shard_;
  int64_t element_size_;
};

}  // namespace

int64_t read_own_slices(const at::Tensor& target, const StoredTensor& stored) {
  const at::NoGradGuard no_grad;
  const DistributedImpl* impl = distributed_impl(target);
  const LayoutRef layout = layout_of(target);
  TORCH_CHECK_VALUE(layout->pending().empty(), "cannot read a file into a pending tensor");
  if (impl != nullptr && !impl->mesh().is_member()) return 0;
  const Coordinate coordinate = impl != nullptr ? impl->mesh().coordinate() : Coordinate{};
  const at::Tensor local = impl != nullptr ? to_local(target, impl->mesh(), layout) : target;
  const bool fits = local.is_cpu() && local.is_contiguous() && local.scalar_type() == stored.type;
  const at::Tensor shard = fits ? local : at::empty(local.sizes(), stored.type);
  SliceReader reader(stored, target.numel(), shard);
  for (const Overlap& overlap :
       intersect(footprint_of(*Layout::replicated(layout->shape()), coordinate),
                 footprint_of(*layout, coordinate))) {
    reader.read(overlap, 0, overlap.source.offset, overlap.target.offset);
  }
  // Even onto itself, so that the write is counted.
  local.copy_(shard);
  return static_cast<int64_t>(shard.nbytes());
}

}  // namespace shardwright
