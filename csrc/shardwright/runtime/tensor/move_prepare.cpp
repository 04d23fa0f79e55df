// Works out which boxes this rank sends, receives and keeps in each step of a plan.

#include <algorithm>
#include <map>

#include "shardwright/runtime/tensor/move.h"

namespace shardwright {
namespace {

std::vector<Box> boxes_at(const Layout& layout, const DeviceMesh& mesh, int rank) {
  const std::optional<Coordinate> coordinate = mesh.grid().coordinate_of(rank);
  return coordinate ? boxes_of(layout, *coordinate) : std::vector<Box>{};
}

// Whether the overlap is one unbroken stretch of both shards.
bool is_one_stretch(const Overlap& overlap) {
  const Shape packed = contiguous_strides(overlap.size);
  for (size_t dim = 0; dim < packed.size(); ++dim) {
    if (overlap.size[dim] > 1 && (overlap.source.strides[dim] != packed[dim] ||
                                  overlap.target.strides[dim] != packed[dim])) {
      return false;
    }
  }
  return true;
}

}  // namespace

MoveRef Move::between(const LayoutRef& from, const DeviceMesh& from_mesh, const LayoutRef& to,
                      const DeviceMesh& to_mesh) {
  constexpr size_t kMostCached = 4096;
  thread_local std::map<std::array<const void*, 4>, MoveRef> cache;
  const std::array<const void*, 4> key{from.get(), &from_mesh, to.get(), &to_mesh};
  if (const auto known = cache.find(key); known != cache.end()) return known->second;
  MoveRef move = std::make_shared<const Move>(from, from_mesh, to, to_mesh);
  if (cache.size() >= kMostCached) cache.clear();
  return cache[key] = std::move(move);
}

Move::Move(LayoutRef from, const DeviceMesh& from_mesh, LayoutRef to, const DeviceMesh& to_mesh)
    : from_(std::move(from)),
      to_(std::move(to)),
      from_mesh_(&from_mesh),
      to_mesh_(&to_mesh),
      local_shape_(to_->local_shape(to_mesh.coordinate())) {
  bool only_reductions = true;
  for (const Step& step : plan_reshard(from_, from_mesh.grid(), to_, to_mesh.grid())) {
    stages_.push_back(prepare(step));
    only_reductions = only_reductions && step.kind == StepKind::kAllReduce;
    if (only_reductions && step.to->pending().empty()) reduction_steps_ = stages_.size();
  }
}

bool Move::communicates() const {
  return std::ranges::any_of(stages_, &Step::communicates, &Stage::step);
}

Move::Stage Move::prepare(const Step& step) const {
  const bool is_on_target =
      step.kind == StepKind::kChangeMesh || step.kind == StepKind::kMakePending;
  const DeviceMesh& mesh = is_on_target ? *to_mesh_ : *from_mesh_;
  Stage stage;
  stage.step = step;
  stage.local_shape = step.to->local_shape(mesh.coordinate());
  if (step.kind == StepKind::kMakePending) return stage;
  if (step.kind == StepKind::kChangeMesh) {
    stage.members = from_mesh_->grid().ranks();
    for (const int rank : to_mesh_->grid().ranks()) {
      if (!from_mesh_->grid().index_of(rank)) stage.members.push_back(rank);
    }
  } else {
    stage.members = mesh.grid().ranks_along(step.parts, mesh.coordinate());
  }
  std::ranges::sort(stage.members);
  if (step.kind == StepKind::kAllReduce) return stage;
  stage.kept = intersect(boxes_at(*step.from, *from_mesh_, mesh.rank()),
                         boxes_at(*step.to, mesh, mesh.rank()));
  if (step.kind == StepKind::kAllGather || step.kind == StepKind::kReduceScatter) {
    prepare_pieces(stage);
  } else if (step.kind != StepKind::kSlice) {
    prepare_exchange(stage);
  }
  return stage;
}

void Move::prepare_pieces(Stage& stage) const {
  const DeviceMesh& mesh = *from_mesh_;
  const bool gathers = stage.step.kind == StepKind::kAllGather;
  const Layout& small = gathers ? *stage.step.from : *stage.step.to;
  const std::vector<Box> large =
      boxes_of(gathers ? *stage.step.to : *stage.step.from, mesh.coordinate());
  std::vector<Overlaps>& pieces = gathers ? stage.received : stage.sent;
  for (const int member : stage.members) {
    const std::vector<Box> boxes = boxes_at(small, mesh, member);
    pieces.push_back(gathers ? intersect(boxes, large) : intersect(large, boxes));
    int64_t size = 0;
    for (const Box& box : boxes) size += element_count(box.size);
    stage.piece_size = std::max(stage.piece_size, size);
  }
  int64_t offset = 0;
  stage.pieces_are_contiguous = std::ranges::all_of(pieces, [&](const Overlaps& piece) {
    const int64_t expected = std::exchange(offset, offset + stage.piece_size);
    return piece.size() == 1 && element_count(piece[0].size) == stage.piece_size &&
           is_one_stretch(piece[0]) &&
           (gathers ? piece[0].target : piece[0].source).offset == expected;
  });
}

void Move::prepare_exchange(Stage& stage) const {
  const Step& step = stage.step;
  const int rank = from_mesh_->rank();
  const auto supplies = [&](int sender, int receiver) {
    if (sender == receiver) return false;
    if (step.kind == StepKind::kExchange) return true;
    return std::ranges::count(suppliers_of(receiver, step, from_mesh_->grid(), to_mesh_->grid()),
                              sender) > 0;
  };
  const std::vector<Box> held = boxes_at(*step.from, *from_mesh_, rank);
  const std::vector<Box> wanted = boxes_at(*step.to, *to_mesh_, rank);
  for (const int member : stage.members) {
    stage.sent.push_back(supplies(rank, member)
                             ? intersect(held, boxes_at(*step.to, *to_mesh_, member))
                             : Overlaps{});
    stage.received.push_back(supplies(member, rank)
                                 ? intersect(boxes_at(*step.from, *from_mesh_, member), wanted)
                                 : Overlaps{});
  }
}

}  // namespace shardwright
