#include "shardwright/core/layout/placement.h"

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

struct AxisUses {
  std::vector<Parts> parts_by_dim;
  std::vector<Pending> pending;
  std::optional<Ragged> ragged;
};

AxisUses sort_by_use(const Placements& placements, const Mesh& mesh, int dim_count) {
  if (std::ssize(placements) != mesh.axis_count()) {
    fail("a mesh of ", mesh.axis_count(), " axes needs that many placements, not ",
         placements.size());
  }
  AxisUses uses{std::vector<Parts>(dim_count), {}, {}};
  for (int axis = 0; axis < mesh.axis_count(); ++axis) {
    const AxisPart part = mesh.whole_axis(axis);
    if (const auto* shard = std::get_if<Shard>(&placements[axis])) {
      if (shard->dim < -dim_count || shard->dim >= dim_count) {
        fail("Shard(", shard->dim, ") does not fit a tensor of ", dim_count, " dimensions");
      }
      uses.parts_by_dim[(shard->dim + dim_count) % dim_count].push_back(part);
    } else if (const auto* partial = std::get_if<Partial>(&placements[axis])) {
      uses.pending.push_back({partial->reduce, {part}});
    } else if (const auto* ragged = std::get_if<RaggedShard>(&placements[axis])) {
      if (uses.ragged) fail("only one mesh axis can hold a RaggedShard");
      uses.ragged = Ragged{part, ragged->dim_count, ragged->units};
    }
  }
  return uses;
}

}  // namespace

LayoutRef layout_from(const Placements& placements, const Mesh& mesh,
                      std::span<const int64_t> shape) {
  const AxisUses uses = sort_by_use(placements, mesh, static_cast<int>(shape.size()));
  std::vector<DimLayout> dims(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] < 0) fail("a tensor cannot have the shape ", bracketed(shape));
    dims[dim].push_back(chunked_factor(shape[dim], uses.parts_by_dim[dim]));
  }
  return Layout::make(std::move(dims), uses.pending, uses.ragged);
}

LayoutRef layout_from_shards(const Placements& placements, const Mesh& mesh,
                             const std::vector<Shape>& shard_shapes) {
  const auto refuse = [&](int first, int second) {
    fail("the shards do not form one tensor under these placements: rank ", mesh.ranks()[first],
         " holds ", bracketed(shard_shapes[first]), " and rank ", mesh.ranks()[second], " holds ",
         bracketed(shard_shapes[second]));
  };
  const size_t dim_count = shard_shapes[0].size();
  for (int index = 0; index < mesh.size(); ++index) {
    if (shard_shapes[index].size() != dim_count) refuse(0, index);
  }
  const AxisUses uses = sort_by_use(placements, mesh, static_cast<int>(dim_count));
  if (uses.ragged) fail("flat ragged shards do not tell the tensor's shape; pass shape=");
  std::vector<DimLayout> dims;
  for (size_t dim = 0; dim < dim_count; ++dim) {
    const Parts& parts = uses.parts_by_dim[dim];
    std::vector<int> first_holder(position_count(parts), -1);
    std::vector<int64_t> sizes(first_holder.size());
    for (int index = 0; index < mesh.size(); ++index) {
      const int position = position_in(parts, mesh.coordinate_at(index));
      if (first_holder[position] < 0) {
        first_holder[position] = index;
        sizes[position] = shard_shapes[index][dim];
      }
      if (sizes[position] != shard_shapes[index][dim]) refuse(first_holder[position], index);
    }
    dims.push_back({sized_factor(parts, sizes)});
  }
  return Layout::make(std::move(dims), uses.pending);
}

std::optional<Placements> placements_of(const Layout& layout, const Mesh& mesh) {
  Placements placements(mesh.axis_count());
  for (int dim = 0; dim < std::ssize(layout.dims()); ++dim) {
    for (const AxisPart& part : parts_of(layout.dims()[dim])) placements[part.axis] = Shard{dim};
  }
  for (const Pending& pending : layout.pending()) {
    for (const AxisPart& part : pending.parts) placements[part.axis] = Partial{pending.reduce};
  }
  if (const auto& ragged = layout.ragged()) {
    if (ragged->part != mesh.whole_axis(ragged->part.axis)) return std::nullopt;
    placements[ragged->part.axis] = RaggedShard{ragged->dim_count, ragged->units};
  }
  if (layout_from(placements, mesh, layout.shape()).get() != &layout) return std::nullopt;
  return placements;
}

}  // namespace shardwright
