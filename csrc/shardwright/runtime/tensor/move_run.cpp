#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "shardwright/core/reshard/cost.h"
#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/timing.h"
#include "shardwright/runtime/tensor/move.h"
#include "shardwright/runtime/tensor/move_operator.h"
#include "shardwright/runtime/tensor/packing.h"

namespace shardwright {
namespace {

// Collectives and windows read memory as it is.
at::Tensor plain_memory(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

at::Tensor view_from(const at::Tensor& local, const Shape& start, const Shape& shape) {
  if (local.sizes() == at::IntArrayRef(shape)) return local;
  int64_t offset = local.storage_offset();
  for (int64_t dim = 0; dim < local.dim(); ++dim) offset += start[dim] * local.stride(dim);
  return local.as_strided(shape, local.strides(), offset);
}

at::Tensor neutral_share(ReduceOp reduce, const at::Tensor& local, const Shape& shape) {
  at::Tensor neutral = at::full(shape, reduce == ReduceOp::kProduct ? 1 : 0, local.options());
  if (local.unsafeGetTensorImpl()->is_wrapped_number())
    neutral.unsafeGetTensorImpl()->set_wrapped_number(true);
  return neutral;
}

// What goes to, or comes from, one member. That is nothing if the list leaves it out.
const Overlaps& overlaps_with(int member, const Group& group, const RankRoutes& routes,
                              const std::vector<Transfer>& transfers) {
  static const Overlaps nothing;
  if (member == group.ranks()[group.own_index()]) return routes.kept;
  const auto found = std::ranges::lower_bound(transfers, member, {}, &Transfer::peer);
  return found != transfers.end() && found->peer == member ? found->overlaps : nothing;
}

// Whether the members' pieces, back to back, are just the shard on one side.
bool lie_in_order(const Group& group, const RankRoutes& routes,
                  const std::vector<Transfer>& transfers, Window Overlap::* side) {
  int64_t end = 0;
  return std::ranges::all_of(group.ranks(), [&](int member) {
    const Overlaps& overlaps = overlaps_with(member, group, routes, transfers);
    if (count_of(overlaps) == 0) return true;
    const auto stretch = stretch_of(overlaps, side);
    return stretch && stretch->begin == std::exchange(end, stretch->end);
  });
}

at::Tensor gather_evenly(const Group& group, const RankRoutes& routes, const at::Tensor& local,
                         const Shape& shape) {
  const at::Tensor stack = group.all_gather(packed(local, routes.kept));
  if (lie_in_order(group, routes, routes.received, &Overlap::target)) return stack.view(shape);
  at::Tensor result = new_buffer(shape, local.options());
  for (int64_t member = 0; member < group.size(); ++member) {
    unpack(result, stack[member],
           overlaps_with(group.ranks()[member], group, routes, routes.received));
  }
  return result;
}

at::Tensor reduce_and_scatter(const Group& group, const RankRoutes& routes, const at::Tensor& local,
                              const Shape& shape, ReduceOp reduce) {
  const auto overlaps_of = [&](int64_t member) -> const Overlaps& {
    return overlaps_with(group.ranks()[member], group, routes, routes.sent);
  };
  Pieces pieces{{}, [&](int64_t member) { return packed(local, overlaps_of(member)); }};
  for (int64_t member = 0; member < group.size(); ++member)
    pieces.counts.push_back(count_of(overlaps_of(member)));
  pieces.lie_in_order = lie_in_order(group, routes, routes.sent, &Overlap::source);
  pieces.all = [&] {
    const int64_t total = std::reduce(pieces.counts.begin(), pieces.counts.end());
    if (pieces.lie_in_order) return view_of_stretch(local, {0, total});
    at::Tensor all = new_buffer({total}, local.options());
    const std::vector<at::Tensor> places = all.split_with_sizes(pieces.counts);
    for (int64_t member = 0; member < group.size(); ++member)
      pack_into(places[member], local, overlaps_of(member));
    return all;
  };
  const at::Tensor own = group.reduce_scatter(pieces, reduce, local);
  if (stretch_of(routes.kept, &Overlap::target)) return own.view(shape);
  at::Tensor result = new_buffer(shape, local.options());
  unpack(result, own, routes.kept);
  return result;
}

at::Tensor exchange_boxes(const Group& group, const RankRoutes& routes, const at::Tensor& local,
                          const Shape& shape, const char* kind) {
  std::map<int, at::Tensor> pieces;
  std::vector<Message> sent;
  for (const Transfer& transfer : routes.sent) {
    at::Tensor& piece = pieces[transfer.piece];
    if (!piece.defined()) piece = packed(local, transfer.overlaps);
    sent.push_back({transfer.peer, piece});
  }
  at::Tensor result = new_buffer(shape, local.options());
  std::vector<Message> received;
  for (const Transfer& transfer : routes.received) {
    const auto stretch = stretch_of(transfer.overlaps, &Overlap::target);
    received.push_back({transfer.peer, stretch ? view_of_stretch(result, *stretch)
                                               : new_buffer({transfer.count}, local.options())});
  }
  group.exchange(kind, sent, received, local);
  copy_overlaps(result, local, routes.kept);
  for (size_t index = 0; index < received.size(); ++index) {
    const at::Tensor& message = received[index].data;
    if (!message.is_alias_of(result)) unpack(result, message, routes.received[index].overlaps);
  }
  return result;
}

at::Tensor make_share(const Step& step, const RankRoutes& routes, const at::Tensor& local,
                      const Shape& shape, const Coordinate& coordinate) {
  TORCH_CHECK((step.reduce != ReduceOp::kAll && step.reduce != ReduceOp::kAny) ||
                  local.scalar_type() == at::kBool,
              "a pending '", to_string(step.reduce), "' cannot stand for a tensor of ",
              local.scalar_type(), ", only for one of Bool");
  if (!has_neutral_share(step.reduce)) return local;
  const bool keeps_value = position_in(step.parts, coordinate) == 0;
  if (keeps_value && step.from->dims() == step.to->dims() &&
      step.from->ragged() == step.to->ragged())
    return local;
  at::Tensor share = neutral_share(step.reduce, local, shape);
  if (keeps_value) copy_overlaps(share, plain_memory(local), routes.kept);
  return share;
}

}  // namespace

at::Tensor Move::run(at::Tensor local, size_t first, size_t last, bool is_on_host) const {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (size_t index = first; index < std::min(last, stages_.size()); ++index) {
    local = run_stage(stages_[index], std::move(local), is_on_host);
  }
  return local;
}

at::Tensor Move::run_stage(const Stage& stage, at::Tensor local, bool is_on_host) {
  const Step& step = stage.step;
  // An all-reduce may be given a flat view of the shard.
  const Shape shape = step.kind == StepKind::kAllReduce ? local.sizes().vec() : stage.local_shape;
  const auto shape_only = [&] { return at::empty(shape, local.options().device(at::kMeta)); };
  const bool was_member = stage.from_mesh->is_member();
  const bool is_member = stage.to_mesh->is_member();
  if (!was_member && is_member)
    local = at::empty({0}, local.options().device(is_on_host ? at::kCPU : stage.to_mesh->device()));
  if (local.is_meta() || (!was_member && !is_member) || (!is_member && !step.communicates()))
    return shape_only();

  if (step.kind == StepKind::kMakePending)
    return make_share(step, stage.routes, local, shape, stage.to_mesh->coordinate());
  if (stage.view_start && was_member) return view_from(local, *stage.view_start, shape);
  const ProfileRange range("redistribute", stage.description);
  local = plain_memory(local);
  if (step.kind == StepKind::kSlice) {
    at::Tensor result = new_buffer(shape, local.options());
    copy_overlaps(result, local, stage.routes.kept);
    return result;
  }

  if (MoveRecording::is_active()) {
    return MoveRecording::run(
        {step.from.get(), stage.from_mesh, step.to.get(), stage.to_mesh},
        [stage, is_on_host](const at::Tensor& shard) {
          return run_stage(stage, shard, is_on_host);
        },
        local, shape);
  }
  // A rank that was outside the source's mesh has not followed where the tensor came from.
  const PurposeScope purpose(
      {{}, stage.description, step.changes_mesh() ? std::optional<uint64_t>(0) : std::nullopt});
  const Group& group = stage.from_mesh->communicator()->group(
      stage.routes.members, local.is_cpu() && !stage.from_mesh->device().is_cpu());
  if (step.kind == StepKind::kAllReduce) return group.all_reduce(local, step.reduce);
  if (step.kind == StepKind::kReduceScatter)
    return reduce_and_scatter(group, stage.routes, local, shape, step.reduce);
  if (step.kind == StepKind::kAllGather && !group.prefers_messages(local.device()) &&
      is_even(*step.from)) {
    return gather_evenly(group, stage.routes, local, shape);
  }
  const at::Tensor result = exchange_boxes(group, stage.routes, local, is_member ? shape : Shape{0},
                                           to_string(step.kind));
  return is_member ? result : shape_only();
}

}  // namespace shardwright
