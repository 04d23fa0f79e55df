#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <numeric>

#include "shardwright/runtime/tensor/move.h"

namespace shardwright {
namespace {

// Collectives and windows read memory as it is.
at::Tensor plain_memory(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

at::Tensor window_in(const at::Tensor& shard, const Shape& size, const Window& window) {
  return shard.as_strided(size, window.strides, shard.storage_offset() + window.offset);
}

void copy_overlaps(const at::Tensor& target, const at::Tensor& source,
                   const std::vector<Overlap>& overlaps) {
  for (const Overlap& overlap : overlaps) {
    window_in(target, overlap.size, overlap.target)
        .copy_(window_in(source, overlap.size, overlap.source));
  }
}

std::vector<int64_t> message_sizes(const std::vector<std::vector<Overlap>>& messages) {
  std::vector<int64_t> sizes;
  for (const auto& message : messages) {
    int64_t& size = sizes.emplace_back();
    for (const Overlap& overlap : message) size += element_count(overlap.size);
  }
  return sizes;
}

// Calls `visit(overlap, its place in the flat buffer)`.
template <typename Visit>
void for_each_packed(const at::Tensor& buffer, const std::vector<std::vector<Overlap>>& messages,
                     const Visit& visit) {
  int64_t offset = 0;
  for (const auto& message : messages) {
    for (const Overlap& overlap : message) {
      visit(overlap, window_in(buffer, overlap.size, {offset, contiguous_strides(overlap.size)}));
      offset += element_count(overlap.size);
    }
  }
}

at::Tensor slice(const Step& step, const Shape& shape, const std::vector<Overlap>& kept,
                 const at::Tensor& local) {
  if (kept.size() == 1 && !step.from->ragged() && !step.to->ragged()) {
    // One box is a view, whatever the strides of `local` are.
    int64_t rest = kept[0].source.offset;
    int64_t offset = local.storage_offset();
    for (int64_t dim = 0; dim < local.dim(); ++dim) {
      offset += rest / kept[0].source.strides[dim] * local.stride(dim);
      rest %= kept[0].source.strides[dim];
    }
    return local.as_strided(shape, local.strides(), offset);
  }
  at::Tensor result = at::empty(shape, local.options());
  copy_overlaps(result, local.contiguous(), kept);
  return result;
}

// The first rank keeps the value, and the others take the reduction's neutral element.
at::Tensor share(const Step& step, const at::Tensor& local, const Coordinate& coordinate) {
  const bool has_neutral_share = step.reduce == ReduceOp::kSum || step.reduce == ReduceOp::kNorm ||
                                 step.reduce == ReduceOp::kProduct;
  if (!has_neutral_share || position_in(step.parts, coordinate) == 0) return local;
  at::Tensor neutral = at::full({}, step.reduce == ReduceOp::kProduct ? 1 : 0, local.options());
  if (!local.unsafeGetTensorImpl()->is_wrapped_number()) return neutral.expand(local.sizes());
  neutral.unsafeGetTensorImpl()->set_wrapped_number(true);
  return neutral;
}

}  // namespace

at::Tensor Move::run(at::Tensor local, size_t first, size_t last) const {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (size_t index = first; index < std::min(last, stages_.size()); ++index) {
    local = run_stage(stages_[index], local);
  }
  return local;
}

const Group& Move::group_of(const Stage& stage) const {
  return from_mesh_->communicator()->group(stage.members);
}

at::Tensor Move::run_stage(const Stage& stage, const at::Tensor& local) const {
  const Step& step = stage.step;
  if (step.kind == StepKind::kMakePending) return share(step, local, to_mesh_->coordinate());
  const bool joins_from_outside =
      step.kind == StepKind::kChangeMesh && !from_mesh_->is_member() && to_mesh_->is_member();
  if (joins_from_outside)
    return exchange(stage, at::empty({0}, local.options().device(to_mesh_->device())));
  if (local.is_meta() || !from_mesh_->is_member()) {
    const at::IntArrayRef shape =
        step.kind == StepKind::kAllReduce ? local.sizes() : stage.local_shape;
    return at::empty(shape, local.options().device(at::kMeta));
  }
  switch (step.kind) {
    case StepKind::kSlice:
      return slice(step, stage.local_shape, stage.kept, local);
    case StepKind::kAllReduce:
      return group_of(stage).all_reduce(plain_memory(local), step.reduce);
    case StepKind::kAllGather:
      return all_gather(stage, plain_memory(local));
    case StepKind::kReduceScatter:
      return reduce_scatter(stage, plain_memory(local));
    default:
      return exchange(stage, plain_memory(local));
  }
}

at::Tensor Move::all_gather(const Stage& stage, const at::Tensor& local) const {
  at::Tensor piece = local.view(-1);
  if (piece.numel() < stage.piece_size) {
    piece = at::constant_pad_nd(piece, {0, stage.piece_size - piece.numel()});
  }
  const at::Tensor pieces = group_of(stage).all_gather(piece);
  if (stage.pieces_are_contiguous) return pieces.view(stage.local_shape);
  at::Tensor result = at::empty(stage.local_shape, local.options());
  for (int64_t member = 0; member < pieces.size(0); ++member) {
    copy_overlaps(result, pieces[member], stage.received[member]);
  }
  return result;
}

at::Tensor Move::reduce_scatter(const Stage& stage, const at::Tensor& local) const {
  const Group& group = group_of(stage);
  if (stage.step.reduce != ReduceOp::kSum || !Group::sums_natively(local.scalar_type())) {
    return slice(stage.step, stage.local_shape, stage.kept,
                 group.all_reduce(local, stage.step.reduce));
  }
  const Shape shape{group.size(), stage.piece_size};
  const at::Tensor pieces = stage.pieces_are_contiguous
                                ? local.view(-1).narrow(0, 0, element_count(shape)).view(shape)
                                : at::zeros(shape, local.options());
  for (int64_t member = 0; !stage.pieces_are_contiguous && member < group.size(); ++member) {
    copy_overlaps(pieces[member], local, stage.sent[member]);
  }
  return group.reduce_scatter(pieces)
      .narrow(0, 0, element_count(stage.local_shape))
      .view(stage.local_shape);
}

at::Tensor Move::exchange(const Stage& stage, const at::Tensor& local) const {
  const std::vector<int64_t> send_counts = message_sizes(stage.sent);
  const at::Tensor sent =
      at::empty({std::reduce(send_counts.begin(), send_counts.end())}, local.options());
  for_each_packed(sent, stage.sent, [&](const Overlap& overlap, const at::Tensor& packed) {
    packed.copy_(window_in(local, overlap.size, overlap.source));
  });
  const at::Tensor received =
      group_of(stage).all_to_all(sent, send_counts, message_sizes(stage.received));
  if (!to_mesh_->is_member())
    return at::empty(stage.local_shape, local.options().device(at::kMeta));
  at::Tensor result = at::empty(stage.local_shape, local.options());
  copy_overlaps(result, local, stage.kept);
  for_each_packed(received, stage.received, [&](const Overlap& overlap, const at::Tensor& packed) {
    window_in(result, overlap.size, overlap.target).copy_(packed);
  });
  return result;
}

}  // namespace shardwright
