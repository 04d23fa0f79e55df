#include "shardwright/runtime/tensor/overlap.h"

#include <ATen/Functions.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "shardwright/runtime/comm/purpose.h"

namespace shardwright {
namespace {

thread_local PendingReduceScatter* innermost_pending_reduce_scatter = nullptr;

// The transfers hold the memory. A failure has ended the job, and the next call says so.
void wait_quietly(const std::vector<Wait>& waits) noexcept {
  try {
    for (const Wait& wait : waits) wait();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

// Below this, the further calls cost more than the wait that they hide.
std::atomic<int64_t> RowPieces::least_bytes = 1U << 20U;

std::optional<RowPieces> RowPieces::of(const Move& move, const DeviceMesh& mesh,
                                       int64_t element_size) {
  const Shape& shape = move.to()->shape();
  // A trace would miss the transfers, and a selective checkpoint skips the product when it replays.
  const bool is_observed = c10::impl::TorchDispatchModeTLS::any_modes_set();
  if (element_count(shape) * element_size < 2 * least_bytes || !mesh.is_member() || is_checking() ||
      is_observed) {
    return std::nullopt;
  }
  const ReshardPlan plan = move.plan();
  if (plan.size() != 1 || plan[0].changes_mesh()) return std::nullopt;
  const Step& step = plan[0];
  const bool gathers = step.kind == StepKind::kAllGather && step.to->is_replicated();
  const bool scatters = step.kind == StepKind::kReduceScatter && step.reduce == ReduceOp::kSum &&
                        !step.from->is_split() && step.to->pending().empty();
  const Layout& split = gathers ? *step.from : *step.to;
  if ((!gathers && !scatters) || split.ragged()) return std::nullopt;
  const std::vector<DimLayout>& dims = split.dims();
  const auto is_cut = [](const DimLayout& dim) { return is_split(dim); };
  const auto dim = std::ranges::find_if(dims, is_cut);
  if (std::ranges::count_if(dims, is_cut) != 1 || dim + 1 == dims.end() || dim->size() != 1 ||
      has_empty_piece(*dim)) {
    return std::nullopt;
  }
  RowPieces pieces{&mesh.group_along(parts_of(*dim))};
  if (element_count(shape) * element_size < pieces.group->size() * least_bytes) return std::nullopt;
  const size_t index = dim - dims.begin();
  pieces.outer = element_count(std::span(shape).first(index));
  pieces.extent = shape[index];
  pieces.inner = element_count(std::span(shape).subspan(index + 1)) / shape.back();
  for (const int rank : pieces.group->ranks())
    pieces.runs.push_back(
        (*dim)[0].held_at(mesh.grid().coordinate_of(rank).value_or(Coordinate{})));
  return pieces;
}

at::Tensor RowPieces::rows_of(const at::Tensor& matrix, int64_t columns, int64_t member) const {
  return matrix.view({outer, extent * inner, columns})
      .slice(1, runs[member].begin * inner, runs[member].end * inner);
}

PendingGather::PendingGather(RowPieces pieces, const at::Tensor& shard, const Shape& shape)
    : pieces_(std::move(pieces)) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  whole_ = at::empty(shape, shard.options());
  const Group& group = *pieces_.group;
  for (int64_t round = 0; round < group.size(); ++round) {
    const at::Tensor place = pieces_.rows_of(whole_, shape.back(), pieces_.member_at(-round));
    parts_.push_back(pieces_.outer == 1 ? place : at::empty(place.sizes(), place.options()));
  }
  // A copy, because the caller may write to its shard.
  parts_[0].view(shard.sizes()).copy_(shard);
  const Group::Rounds start = group.begin_rounds("all_gather", whole_);
  waits_.emplace_back([] {});
  for (int64_t round = 1; round < group.size(); ++round) {
    waits_.push_back(start({group.ranks()[pieces_.member_at(round)], parts_[0]},
                           {group.ranks()[pieces_.member_at(-round)], parts_[round]}));
  }
}

PendingGather::~PendingGather() { wait_quietly(waits_); }

void PendingGather::consume(const std::function<void(int64_t, const at::Tensor&)>& use) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (int64_t round = 0; round < std::ssize(parts_); ++round) {
    waits_[round]();
    const int64_t member = pieces_.member_at(-round);
    use(member, parts_[round]);
    if (pieces_.outer > 1) pieces_.rows_of(whole_, whole_.size(-1), member).copy_(parts_[round]);
  }
  is_complete_ = true;
  parts_.clear();
  waits_.clear();
  whole_.reset();
}

void PendingGather::complete() {
  if (!is_complete_) consume([](int64_t /*member*/, const at::Tensor& /*rows*/) {});
}

PendingReduceScatter::PendingReduceScatter(MoveRef move, RowPieces pieces)
    : move_(std::move(move)),
      pieces_(std::move(pieces)),
      outer_(std::exchange(innermost_pending_reduce_scatter, this)) {}

PendingReduceScatter::~PendingReduceScatter() {
  innermost_pending_reduce_scatter = outer_;
  wait_quietly(waits_);
}

PendingReduceScatter* PendingReduceScatter::open() {
  PendingReduceScatter* const own = innermost_pending_reduce_scatter;
  return own != nullptr && !own->product_.defined() ? own : nullptr;
}

void PendingReduceScatter::produce(const at::Tensor& product,
                                   const std::function<void(int64_t, const at::Tensor&)>& fill) {
  const Group& group = *pieces_.group;
  product_ = product;
  const at::Tensor own = pieces_.rows_of(product, product.size(-1), group.own_index());
  terms_ = at::empty({group.size(), own.size(0), own.size(1), own.size(2)}, own.options());
  const Group::Rounds start = group.begin_rounds("reduce_scatter", product);
  for (int64_t round = 1; round < group.size(); ++round) {
    const int64_t target = pieces_.member_at(round);
    const int64_t source = pieces_.member_at(-round);
    const at::Tensor rows = pieces_.rows_of(product, product.size(-1), target);
    fill(target, rows);
    waits_.push_back(
        start({group.ranks()[target], rows.contiguous()}, {group.ranks()[source], terms_[source]}));
  }
  fill(group.own_index(), own);
  terms_[group.own_index()].copy_(own);
}

at::Tensor PendingReduceScatter::take(const Move& move, const at::Tensor& shard) {
  PendingReduceScatter* const own = innermost_pending_reduce_scatter;
  if (own == nullptr || !own->terms_.defined() || move.from() != own->move_->from() ||
      move.to() != own->move_->to() || !shard.is_alias_of(own->product_) ||
      !shard.is_contiguous()) {
    return {};
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (const Wait& wait : own->waits_) wait();
  const at::Tensor terms = std::exchange(own->terms_, {});
  return terms.sum(0, false, terms.scalar_type()).view(move.local_shape());
}

}  // namespace shardwright
