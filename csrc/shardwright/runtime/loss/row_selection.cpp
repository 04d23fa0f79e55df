// The operators of a loss that choose among rows. Each row stays with its micro-batch.

#include <ATen/Functions.h>

#include "shardwright/runtime/loss/tracker.h"
#include "shardwright/runtime/tensor/impl.h"

namespace shardwright {
namespace {

// Returns a plain tensor with all of an operand's values, or an undefined one.
at::Tensor whole_of(const at::Tensor& tensor) {
  const Tracked* state = state_of(tensor);
  if (state != nullptr) return state->has_whole() ? state->whole : at::Tensor();
  return distributed_impl(tensor) == nullptr ? tensor : at::Tensor();
}

Shape read_numbers(const at::Tensor& tensor) {
  const at::Tensor host = tensor.to(at::kCPU, at::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

// Counts negative indices from the end. Nothing, if any lies outside.
std::optional<Shape> read_indices(const at::Tensor& tensor, int64_t size) {
  Shape indices = read_numbers(tensor);
  for (int64_t& index : indices) {
    if (index < -size || index >= size) return std::nullopt;
    if (index < 0) index += size;
  }
  return indices;
}

at::Tensor as_indices(const Shape& indices, const at::Tensor& like) {
  return at::tensor(indices, at::kLong).to(like.device());
}

Shape with_extent(at::IntArrayRef sizes, int64_t dim, int64_t extent) {
  Shape changed = sizes.vec();
  changed[dim] = extent;
  return changed;
}

int64_t dim_of(const OperatorCall& call) {
  return at::maybe_wrap_dim(call.argument("dim").toInt(), call.operands()[0].dim());
}

}  // namespace

LossTracker::Results LossTracker::select_rows(const OperatorCall& call) {
  if (call.is({"scatter_add", "index_add"})) return add_at_indices(call);
  if (call.info().writes) return std::nullopt;
  if (call.is({"cat"})) return concatenate_rows(call);
  const at::Tensor& tensor = call.operands()[0];
  const Tracked* rows = state_of(tensor);
  if (rows == nullptr) return std::nullopt;
  if (call.is({"slice"}) && dim_of(call) == rows->dim) {
    const int64_t size = tensor.size(rows->dim);
    const auto bound = [&](const char* name, int64_t usual) {
      const int64_t index = call.argument(name).toOptional<int64_t>().value_or(usual);
      return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
    };
    const int64_t step = call.argument("step").toInt();
    if (step < 1) return std::nullopt;
    return Tensors{slice_rows(tensor, bound("start", 0), bound("end", size), step)};
  }
  if (call.is({"split", "split_with_sizes"}) && dim_of(call) == rows->dim) {
    Tensors parts = call.on({meta_like(tensor)}).run();
    int64_t begin = 0;
    for (at::Tensor& part : parts) {
      const int64_t end = begin + part.size(rows->dim);
      part = slice_rows(tensor, std::exchange(begin, end), end, 1);
    }
    return parts;
  }
  // What has a whole value is chosen from that, and then fits any rows that it meets.
  if (rows->has_whole()) return std::nullopt;
  if (call.is({"masked_select"}) && tensor.sizes() == call.operands()[1].sizes())
    return mask_rows(tensor, call.operands()[1]);
  return call.is({"index", "index_select"}) ? index_rows(call) : std::nullopt;
}

at::Tensor LossTracker::slice_rows(const at::Tensor& tensor, int64_t begin, int64_t end,
                                   int64_t step) {
  const Tracked& rows = *state_of(tensor);
  Tracked state{.dim = rows.dim, .memory = rows.memory};
  if (rows.has_whole()) state.whole = rows.whole.slice(rows.dim, begin, end, step);
  if (step == 1) {
    state.owners = rows.owners.sliced({begin, end});
    const int64_t before = rows.owners.sliced({0, begin}).count_of(own_);
    state.local = rows.local.narrow(rows.dim, before, state.owners.count_of(own_));
  } else {
    Shape indices;
    for (int64_t index = begin; index < end; index += step) indices.push_back(index);
    RowOwners::Selection selection = rows.owners.selected(indices, own_);
    state.owners = std::move(selection.owners);
    state.local = rows.local.index_select(rows.dim, as_indices(selection.local_indices, tensor));
    state.memory->is_read_only = true;
  }
  const at::Tensor view = meta_like(tensor).slice(rows.dim, begin, end, step);
  return wrap(std::move(state), view.sizes(), view.strides());
}

LossTracker::Results LossTracker::concatenate_rows(const OperatorCall& call) {
  Tracked state{.dim = dim_of(call)};
  Tensors locals;
  Tensors wholes;
  for (const at::Tensor& operand : call.operands()) {
    const Tracked* rows = state_of(operand);
    if (rows == nullptr || rows->dim != state.dim) return std::nullopt;
    state.owners.append(rows->owners);
    locals.push_back(rows->local);
    if (rows->has_whole()) wholes.push_back(rows->whole);
  }
  state.local = at::cat(locals, state.dim);
  const Shape sizes = with_extent(state.local.sizes(), state.dim, state.owners.size());
  if (wholes.size() == locals.size() && element_count(sizes) <= whole_limit_)
    state.whole = at::cat(wholes, state.dim);
  return Tensors{wrap(std::move(state), sizes)};
}

// x[rows], x[mask], x[arange(n), labels], and index_select.
LossTracker::Results LossTracker::index_rows(const OperatorCall& call) {
  Tensors operands = call.operands();
  const Tracked& rows = *state_of(operands[0]);
  if (operands.size() < 2) return std::nullopt;
  const at::Tensor index = operands[1];
  if (call.is({"index"})) {
    const auto indices = call.argument("indices").toListRef();
    if (rows.dim != 0 || indices.size() != operands.size() - 1) return std::nullopt;
    if (index.scalar_type() == at::kBool && operands.size() == 2)
      return mask_rows(operands[0], index);
  } else if (dim_of(call) != rows.dim) {
    return std::nullopt;
  }
  const auto fits = [&](const at::Tensor& other) {
    return other.element_size() > 1 && other.dim() <= index.dim();
  };
  const at::Tensor whole = whole_of(index);
  if (!whole.defined() || index.dim() == 0 || index.numel() != index.size(0) ||
      !std::all_of(operands.begin() + 1, operands.end(), fits)) {
    return std::nullopt;
  }
  const std::optional<Shape> indices = read_indices(whole, rows.owners.size());
  if (!indices) return std::nullopt;
  RowOwners::Selection selection = rows.owners.selected(*indices, own_);
  for (size_t position = 2; position < operands.size(); ++position) {
    const at::Tensor other = operands[position];
    if (other.dim() < index.dim() || other.size(0) == 1) {
      operands[position] = tracked_impl(other) != nullptr ? whole_of(other) : other;
    } else if (other.size(0) == index.size(0)) {
      operands[position] = entries_of(other, 0, selection.owners).value_or(at::Tensor());
    } else {
      return std::nullopt;
    }
    if (!operands[position].defined()) return std::nullopt;
  }
  operands[1] = as_indices(selection.local_indices, whole)
                    .view(with_extent(index.sizes(), 0, std::ssize(selection.local_indices)));
  operands[0] = rows.local;
  Tracked state{
      .local = call.on(operands).run()[0], .dim = rows.dim, .owners = std::move(selection.owners)};
  const Shape sizes = with_extent(state.local.sizes(), state.dim, state.owners.size());
  return Tensors{wrap(std::move(state), sizes)};
}

LossTracker::Results LossTracker::mask_rows(const at::Tensor& tensor, const at::Tensor& mask) {
  const Tracked& rows = *state_of(tensor);
  const at::Tensor whole = whole_of(mask);
  if (!whole.defined() || rows.dim != 0 || mask.dim() == 0 || mask.numel() == 0 ||
      mask.size(0) != tensor.size(0)) {
    return std::nullopt;
  }
  const at::Tensor own = take_ranges(whole, 0, rows.owners.ranges_of(own_));
  Tracked state{
      .local = rows.local.index({own}),
      .owners = rows.owners.repeated(read_numbers(whole.reshape({mask.size(0), -1}).sum(1)))};
  const Shape sizes = with_extent(state.local.sizes(), 0, state.owners.size());
  return Tensors{wrap(std::move(state), sizes)};
}

// Adding rows into a table is a sum over the rows.
LossTracker::Results LossTracker::add_at_indices(const OperatorCall& call) {
  const Tensors& operands = call.operands();
  const at::Tensor& table = operands[0];
  const int64_t dim = dim_of(call);
  const int64_t index_dim = call.is({"index_add"}) ? 0 : dim;
  const Tracked* source = state_of(operands[2]);
  const bool source_leads = source != nullptr && !source->has_whole();
  const Tracked* rows = source_leads ? source : state_of(operands[1]);
  if (tracked_impl(table) != nullptr || rows == nullptr || rows->has_whole() ||
      rows->dim != (source_leads ? dim : index_dim) || table.scalar_type() == at::kBool ||
      operands[1].dim() == 0 || operands[1].size(index_dim) != operands[2].size(dim)) {
    return std::nullopt;
  }
  const auto indices = entries_of(operands[1], index_dim, rows->owners);
  const auto values = entries_of(operands[2], dim, rows->owners);
  if (!indices || !values) return std::nullopt;
  return Tensors{sum_of(run_local(call, {term_of(table), *indices, *values})[0], table.sizes())};
}

}  // namespace shardwright
