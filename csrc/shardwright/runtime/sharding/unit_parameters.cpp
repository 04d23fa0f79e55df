// A unit's shards, and their gathering.

#include <ATen/Functions.h>

#include "shardwright/core/sharding/flat.h"
#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/head/head_weights.h"
#include "shardwright/runtime/sharding/unit.h"
#include "shardwright/runtime/tensor/alias_group.h"

namespace shardwright {

Unit::Unit(const std::vector<Member>& members, const DeviceMesh& mesh, const AxisPart& shard_part,
           const Parts& replica_parts, const UnitOptions& options, std::shared_ptr<BufferPool> pool)
    : options_(options),
      pool_(std::move(pool)),
      shards_(mesh.group_along({shard_part})),
      replicas_(mesh.group_along(replica_parts)),
      has_distributed_leaves_(members.at(0).compute_mesh == &mesh) {
  lay_out(members, mesh, shard_part);
  const at::ScalarType type = members[0].shard.scalar_type();
  const auto on_device = at::TensorOptions(mesh.device());
  const at::ScalarType compute_type =
      at::isFloatingType(type) ? options.compute_type.value_or(type) : type;
  const int64_t count = std::ranges::max(pieces_, {}, &Range::end).end;
  const int64_t own_count = pieces_[shards_.own_index()].size();
  gathered_ = BufferPool::make_hollow(count, on_device.dtype(compute_type));
  at::ScalarType reduce_type =
      at::isFloatingType(type) ? options.reduce_type.value_or(compute_type) : type;
  // With nothing to send, gradients go straight into the memory that becomes `.grad`.
  if (!is_shared() && !options.offloads) reduce_type = at::promote_types(reduce_type, type);
  const auto reduce_options = on_device.dtype(reduce_type);
  whole_gradient_ = BufferPool::make_hollow(count, reduce_options);
  scratch_ = BufferPool::make_hollow(shards_.scratch_for_scatter(pieces_, whole_gradient_),
                                     reduce_options);
  if (options.offloads) {
    shard_ = at::zeros(
        {own_count}, at::dtype(type).pinned_memory(options.pins_memory && !mesh.device().is_cpu()));
  } else if (compute_type == type && (options.stays_gathered || !is_shared())) {
    // The optimizer then writes straight into the gathered buffer.
    options_.stays_gathered = true;
    pool_->fill(gathered_);
    shard_ = own_piece_of(gathered_).zero_();
  } else {
    shard_ = at::zeros({own_count}, on_device.dtype(type));
  }
  for (Parameter& parameter : parameters_) adopt(parameter);
  make_gathered_views();
  const at::Tensor agreed = shard_.to(mesh.device());
  replicas_.broadcast(agreed);
  shard_.copy_(agreed);
}

void Unit::lay_out(const std::vector<Member>& members, const DeviceMesh& mesh,
                   const AxisPart& shard_part) {
  const Coordinate& coordinate = expect_distributed(members.at(0).shard).mesh().coordinate();
  std::vector<LayoutRef> layouts;
  layouts.reserve(members.size());
  for (const Member& member : members) layouts.push_back(layout_of(member.shard));
  const FlatBuffer buffer = lay_out_flat(layouts, coordinate, flat_alignment_on(mesh.device()));
  // A mesh may order its ranks in any way, and a group has them ascending.
  const std::vector<int> ranks = mesh.grid().ranks_along({shard_part}, mesh.coordinate());
  for (const int rank : shards_.ranks()) {
    const auto position = std::ranges::find(ranks, rank) - ranks.begin();
    pieces_.push_back({buffer.bounds[position], buffer.bounds[position + 1]});
  }
  const Range piece = pieces_[shards_.own_index()];
  for (size_t index = 0; index < members.size(); ++index) {
    const Range whole = buffer.tensors[index];
    const Range held = layouts[index]->ragged_range(coordinate);
    const int64_t begin =
        std::clamp(whole.begin + held.begin, piece.begin, piece.end) - piece.begin;
    parameters_.push_back({members[index], layouts[index], whole, {begin, begin + held.size()}});
  }
}

at::Tensor Unit::own_piece_of(const at::Tensor& buffer) const {
  const Range& piece = pieces_[shards_.own_index()];
  return buffer.slice(0, piece.begin, piece.end);
}

std::vector<at::Tensor> Unit::pieces_of(const at::Tensor& buffer) const {
  std::vector<at::Tensor> pieces;
  pieces.reserve(pieces_.size());
  for (const Range& piece : pieces_) pieces.push_back(buffer.slice(0, piece.begin, piece.end));
  return pieces;
}

bool Unit::is_intact(const Parameter& parameter) const {
  const at::Tensor& shard = parameter.member.shard;
  return shard.dtype() == shard_.dtype() &&
         shard.sizes() == at::IntArrayRef(parameter.layout->shape());
}

bool Unit::is_intact() const {
  return std::ranges::all_of(parameters_,
                             [&](const Parameter& parameter) { return is_intact(parameter); });
}

bool Unit::has_shard_changed(const Parameter& parameter) {
  const DistributedImpl& impl = expect_distributed(parameter.member.shard);
  return !impl.local().is_same(parameter.own_view) ||
         parameter.stamp != impl.alias_group()->stamp();
}

// Moves the shard's data into the flat buffer, and makes the shard a view of that.
void Unit::adopt(Parameter& parameter) {
  const at::Tensor& shard = parameter.member.shard;
  DistributedImpl& impl = expect_distributed(shard);
  const DeviceMesh& mesh = impl.mesh();
  const at::Tensor view = shard_.slice(0, parameter.own.begin, parameter.own.end)
                              .view(parameter.layout->local_shape(mesh.coordinate()))
                              .variable_data();
  view.copy_(read_shard(shard, mesh, parameter.layout));
  const at::Tensor rebound = wrap(view, parameter.layout, mesh, view.device());
  distributed_impl(rebound)->set_origin(impl.origin());
  // Shards that the user takes with to_local must count their writes on the parameter's own
  // counter.
  distributed_impl(rebound)->set_version_counter(impl.version_counter());
  impl.rebind(*distributed_impl(rebound));
  impl.mark_as_flat_shard();
  parameter.own_view = impl.local();
  parameter.stamp = impl.alias_group()->stamp();
  parameter.shard_writes = std::make_unique<WriteWatch>(parameter.own_view);
  parameter.shard_writes->follow_aliases(true);
  is_current_ = false;
}

void Unit::make_gathered_views() {
  const bool was_hollow = BufferPool::is_hollow(gathered_);
  pool_->fill(gathered_);
  for (Parameter& parameter : parameters_) {
    const Member& member = parameter.member;
    const Shape block =
        parameter.layout->block_shape(expect_distributed(member.shard).mesh().coordinate());
    // With a version counter of its own, so that autograd takes no refill for a change.
    const at::Tensor view =
        gathered_.slice(0, parameter.whole.begin, parameter.whole.end).view(block).variable_data();
    parameter.gathered_view =
        member.compute_mesh != nullptr
            ? wrap(view, member.compute_layout, *member.compute_mesh, view.device())
            : view;
  }
  if (was_hollow) pool_->empty(gathered_);
}

std::vector<at::Tensor> Unit::gathered_views() const {
  std::vector<at::Tensor> views(parameters_.size());
  std::ranges::transform(parameters_, views.begin(), &Parameter::gathered_view);
  return views;
}

void Unit::bind(const std::vector<at::Tensor>& leaves, const std::function<void()>& on_gradient) {
  on_gradient_ = on_gradient;
  for (size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index].leaf = leaves.at(index);
    parameters_[index].leaf_writes = std::make_unique<WriteWatch>(leaves[index]);
  }
}

void Unit::catch_up() {
  adopt_assigned_shards();
  for (size_t index = 0; index < parameters_.size(); ++index) {
    Parameter& parameter = parameters_[index];
    const at::Tensor& shard = parameter.member.shard;
    const DistributedImpl& impl = expect_distributed(shard);
    // Other models share the engine, so only running this one is an error.
    if (!is_intact(parameter)) continue;
    if (std::exchange(parameter.stamp, impl.alias_group()->stamp()) != impl.alias_group()->stamp())
      is_current_ = false;
    if (parameter.shard_writes->reset()) is_current_ = false;
    if (parameter.leaf.requires_grad() != shard.requires_grad())
      parameter.leaf.set_requires_grad(shard.requires_grad());
    if (shard.requires_grad() && !parameter.accumulator) watch_leaf(index);
  }
}

bool Unit::holds_memory_of(const at::Tensor& tensor) const {
  const DistributedImpl* impl = distributed_impl(tensor);
  const at::Tensor& local = impl != nullptr ? impl->local_so_far() : tensor;
  return local.has_storage() && local.is_alias_of(gathered_);
}

void Unit::start_gather(bool may_round) {
  finish_gather();
  for (Parameter& parameter : parameters_) {
    parameter.leaf_writes->forget_arrays();
    has_lost_write_ = has_lost_write_ || parameter.leaf_writes->is_written();
  }
  pool_->fill(gathered_);
  is_rounded_ = may_round && can_round_gather();
  if (is_rounded_ && float8_type) {
    gathering_ = start_float8_gather(*float8_type);
    is_current_ = true;
    return;
  }
  HostCopy upload;
  if (options_.offloads) {
    upload = HostCopy(own_piece_of(gathered_), shard_);
  } else if (!shard_.is_alias_of(gathered_)) {
    own_piece_of(gathered_).copy_(shard_);
  }
  if (custom_gather && is_shared()) {
    upload.wait_on_host();
    std::vector<at::Tensor> pieces = pieces_of(gathered_);
    // A gather that rounds must not write to the optimizer's weights.
    if (shard_.is_alias_of(gathered_)) pieces[shards_.own_index()] = shard_.clone();
    custom_gather(shards_.ranks(), pieces);
  } else {
    gathering_ = [upload, wait = shards_.start_gather(gathered_, pieces_, upload.stream())] {
      // The host may write to an offloaded shard as soon as a forward pass returns.
      upload.wait_on_host();
      wait();
    };
  }
  is_current_ = true;
}

void Unit::finish_gather() {
  if (const Wait wait = std::exchange(gathering_, {})) wait();
}

void Unit::release() {
  finish_gather();
  if (options_.stays_gathered) return;
  for (Parameter& parameter : parameters_) {
    parameter.leaf_writes->forget_arrays();
    parameter.shard_writes->forget_arrays();
  }
  HeadWeights::stop_borrowing(gathered_);
  if (!keeps_memory) pool_->empty(gathered_);
  is_current_ = false;
}

}  // namespace shardwright
