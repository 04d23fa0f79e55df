// What the user writes to a unit's gathered leaves.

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

bool Unit::has_new_writes(Parameter& parameter) {
  const DistributedImpl* impl = distributed_impl(parameter.gathered_view);
  const uint64_t writes = parameter.leaf._version() + parameter.data_writes.current_version() +
                          (impl != nullptr ? impl->alias_group()->stamp() : 0);
  return std::exchange(parameter.leaf_writes, writes) != writes;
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
    if (has_new_writes(parameter) || is_assigned) written = parameter.leaf;
  }
  if (written.defined()) is_current_ = false;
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

Unit::Writes Unit::keep_writes() {
  std::vector<std::pair<at::Tensor, at::Tensor>> assignments;
  std::vector<Range> written;
  Writes outcome = Writes::kKept;
  bool is_stale = !is_current_;
  for (Parameter& parameter : parameters_) {
    const at::Tensor values = take_assigned_data(parameter);
    const bool fits = values.defined() && values.dtype() == parameter.leaf.dtype() &&
                      values.sizes() == parameter.leaf.sizes();
    if (fits) assignments.emplace_back(parameter.leaf, values);
    if (values.defined() && !fits) outcome = Writes::kOfAnotherKind;
    if (!has_new_writes(parameter) && !fits) continue;
    written.push_back(parameter.own);
    is_stale = is_stale || has_shard_changed(parameter);
  }
  if (BufferPool::is_hollow(gathered_)) return Writes::kKept;
  if (written.empty()) return outcome;
  // Ranks may have written different values, and each keeps its own piece.
  is_current_ = false;
  if (is_stale) return Writes::kToStaleCopy;
  if (!assignments.empty()) move_to_new_buffer();
  for (const auto& [leaf, values] : assignments) leaf.copy_(values);
  for (Parameter& parameter : parameters_) has_new_writes(parameter);
  for (const Range& own : written) {
    copy_changes(shard_.slice(0, own.begin, own.end),
                 own_piece_of(gathered_).slice(0, own.begin, own.end));
  }
  return outcome;
}

}  // namespace shardwright
