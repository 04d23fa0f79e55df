// What the user writes to a unit's gathered leaves, or assigns to its shards.

#include <ATen/Functions.h>

#include "shardwright/runtime/sharding/unit.h"
#include "shardwright/runtime/tensor/alias_group.h"

namespace shardwright {
namespace {

bool is_same_view(const at::Tensor& first, const at::Tensor& second) {
  return first.has_storage() && first.is_alias_of(second) && first.dtype() == second.dtype() &&
         first.storage_offset() == second.storage_offset() && first.sizes() == second.sizes() &&
         first.strides() == second.strides();
}

// The gathered copy may be of a coarser type, so only what differs from the shard is taken.
void copy_changes(const at::Tensor& shard, const at::Tensor& gathered) {
  const at::Tensor written = gathered.to(shard.device());
  shard.copy_(at::where(written == shard.to(written.dtype()), shard, written));
}

}  // namespace

void Unit::show_gathered(bool shows) {
  for (Parameter& parameter : parameters_) {
    // The two may share their memory.
    parameter.leaf_writes->follow_aliases(shows);
    parameter.shard_writes->follow_aliases(!shows);
    if (!shows) parameter.leaf_writes->forget_arrays();
  }
  std::vector<WriteWatch*> unwritten;
  for (const Parameter& parameter : parameters_) {
    if (!parameter.leaf_writes->is_written()) unwritten.push_back(parameter.leaf_writes.get());
  }
  swap(shows);
  // The C++ interface swaps by assigning the leaves' data, which is no write of the user's.
  for (WriteWatch* watch : unwritten) {
    if (watch->is_written()) watch->reset();
  }
}

// Undoes `leaf.data = values`, which leads the leaf away from its place, and returns the values.
at::Tensor Unit::take_assigned_data(Parameter& parameter) {
  if (is_same_view(local_part_of(parameter.leaf), local_part_of(parameter.gathered_view)))
    return {};
  at::Tensor values = parameter.leaf.variable_data();
  parameter.leaf.set_data(parameter.gathered_view);
  // Data of another dtype has cost the leaf its accumulator. `catch_up` hooks the next one.
  if (values.dtype() != parameter.leaf.dtype()) parameter.accumulator.reset();
  return values;
}

at::Tensor Unit::drop_writes() {
  at::Tensor written;
  for (Parameter& parameter : parameters_) {
    const bool is_assigned = take_assigned_data(parameter).defined();
    if (parameter.leaf_writes->reset() || is_assigned) written = parameter.leaf;
  }
  if (written.defined()) is_current_ = false;
  has_lost_write_ = false;
  return written;
}

// An assignment to `.data` leaves the old values to whoever has kept them, perhaps to assign them
// back.
void Unit::move_to_new_buffer() {
  const bool holds_shard = shard_.is_alias_of(gathered_);
  const at::Tensor old =
      std::exchange(gathered_, BufferPool::make_hollow(gathered_.numel(), gathered_.options()));
  pool_->fill(gathered_);
  gathered_.copy_(old);
  if (holds_shard) shard_ = own_piece_of(gathered_);
  make_gathered_views();
  for (Parameter& parameter : parameters_) {
    if (holds_shard && is_intact(parameter)) adopt(parameter);
    parameter.leaf.set_data(parameter.gathered_view);
  }
}

// The shards get new memory for the same reason.
void Unit::adopt_assigned_shards() {
  const auto is_assigned = [&](const Parameter& parameter) {
    return is_intact(parameter) &&
           !local_part_of(parameter.member.shard).is_same(parameter.own_view);
  };
  if (std::ranges::none_of(parameters_, is_assigned)) return;
  if (!BufferPool::is_hollow(gathered_) && shard_.is_alias_of(gathered_)) {
    finish_gather();
    const bool is_written = std::ranges::any_of(parameters_, [](const Parameter& parameter) {
      return parameter.leaf_writes->is_written();
    });
    move_to_new_buffer();
    if (is_written) return;
    for (Parameter& parameter : parameters_) parameter.leaf_writes->reset();
    return;
  }
  shard_ = at::zeros(shard_.sizes(), shard_.options().pinned_memory(shard_.is_pinned()));
  for (Parameter& parameter : parameters_) {
    if (is_intact(parameter)) adopt(parameter);
  }
}

Unit::Writes Unit::keep_writes(bool are_alike) {
  std::vector<std::pair<at::Tensor, at::Tensor>> assignments;
  std::vector<Parameter*> written;
  Writes outcome = Writes::kKept;
  bool is_stale = !is_current_;
  for (Parameter& parameter : parameters_) {
    const at::Tensor values = take_assigned_data(parameter);
    const bool fits = values.defined() && values.dtype() == parameter.leaf.dtype() &&
                      values.sizes() == parameter.leaf.sizes();
    if (fits) assignments.emplace_back(parameter.leaf, values);
    if (values.defined() && !fits) outcome = Writes::kOfAnotherKind;
    if (!parameter.leaf_writes->reset() && !fits) continue;
    written.push_back(&parameter);
    is_stale = is_stale || has_shard_changed(parameter);
  }
  if (BufferPool::is_hollow(gathered_)) return Writes::kKept;
  if (written.empty()) return outcome;
  is_current_ = false;
  if (is_stale) return Writes::kToStaleCopy;
  if (!assignments.empty()) move_to_new_buffer();
  // Through `.data`, because the graph may have saved the leaf since the assignment.
  for (const auto& [leaf, values] : assignments) leaf.variable_data().copy_(values);
  for (Parameter& parameter : parameters_) parameter.leaf_writes->reset();
  for (Parameter* parameter : written) {
    const Range& own = parameter->own;
    copy_changes(shard_.slice(0, own.begin, own.end),
                 own_piece_of(gathered_).slice(0, own.begin, own.end));
    AliasGroup& shard_aliases = *expect_distributed(parameter->member.shard).alias_group();
    shard_aliases.after_write();
    parameter->stamp = shard_aliases.stamp();
  }
  // Ranks that may have written different values each keep their own piece.
  is_current_ = are_alike;
  return outcome;
}

}  // namespace shardwright
