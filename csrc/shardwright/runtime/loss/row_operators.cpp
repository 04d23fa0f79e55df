// The operators of a loss that treat rows apart, or sum them.

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>

#include "shardwright/runtime/loss/tracker.h"
#include "shardwright/runtime/tensor/geometry.h"
#include "shardwright/runtime/tensor/impl.h"

namespace shardwright {
namespace {

// Where one factor lies in a tensor: in which dimension, and between how many indices.
struct Place {
  int64_t dim = 0;
  int64_t outer = 1;
  int64_t inner = 1;
};

std::optional<Place> place_of(int factor, const FactorDims& dims, const Signature& signature) {
  for (int64_t dim = 0; dim < std::ssize(dims); ++dim) {
    const auto found = std::ranges::find(dims[dim], factor);
    if (found == dims[dim].end()) continue;
    return Place{dim, element_count(signature.extents_of({dims[dim].begin(), found})),
                 element_count(signature.extents_of({found + 1, dims[dim].end()}))};
  }
  return std::nullopt;
}

// Returns a factor of the operand's rows that the rule can split, and on which their owners depend.
std::optional<std::pair<int, RowOwners>> row_factor(const Signature& signature, size_t operand,
                                                    const Tracked& rows) {
  const FactorDims& dims = signature.operands[operand].dims;
  for (const int factor : dims[rows.dim]) {
    const Splitting splitting = signature.factors[factor].splitting;
    if (factor == signature.finished_factor || splitting == Splitting::kNever ||
        splitting == Splitting::kContiguous) {
      continue;
    }
    const Place place = required(place_of(factor, dims, signature));
    if (auto owners = rows.owners.of_factor(place.outer, place.inner))
      return std::pair(factor, std::move(*owners));
  }
  return std::nullopt;
}

// One without a whole value has to stay where it is, and so leads the others.
size_t leader_of(const Tensors& operands) {
  size_t leader = operands.size();
  for (size_t index = operands.size(); index-- > 0;) {
    const Tracked* state = state_of(operands[index]);
    if (state != nullptr && (leader == operands.size() || !state->has_whole())) leader = index;
  }
  return leader;
}

// Returns the whole value of each operand, if all have one that costs nothing to use.
std::optional<Tensors> wholes_of(Tensors operands) {
  for (at::Tensor& operand : operands) {
    const Tracked* state = state_of(operand);
    if (state != nullptr ? !state->has_whole()
                         : operand.requires_grad() || distributed_impl(operand) != nullptr) {
      return std::nullopt;
    }
    if (state != nullptr) operand = state->whole;
  }
  return operands;
}

// These are run as `reshape`, since a micro-batch has other strides and other dimensions of one.
bool is_reshape(const OperatorCall& call) {
  return call.is({"view", "_unsafe_view", "_reshape_alias", "squeeze"});
}

OperatorCall with_local_sizes(OperatorCall call, const Signature& local) {
  for (const Signature::LocalArgument& argument : local.local_arguments) {
    Shape sizes;
    for (const Signature::LocalSize& size : argument.sizes)
      sizes.push_back(size.multiplier * element_count(local.extents_of(size.factors)));
    const bool is_list = call.argument(argument.name).isList();
    call = call.with(argument.name, is_list ? c10::IValue(sizes) : c10::IValue(sizes[0]));
  }
  return call;
}

// Whether the results' terms for the parts of a factor just add up.
bool leaves_sums(const OperatorCall& call, const Signature& signature, int factor) {
  const auto is_sum = [&](const Signature::Result& result) {
    return result.reduce == ReduceOp::kSum && !place_of(factor, result.dims, signature) &&
           std::ranges::count(result.unaffected_by, factor) == 0;
  };
  const auto is_bias = [](const Signature::Operand& operand) {
    return operand.linearity == Linearity::kBias;
  };
  return call.info().kernel == nullptr && !call.info().writes &&
         std::ranges::all_of(signature.results, is_sum) &&
         std::ranges::none_of(signature.operands, is_bias);
}

// Returns a new result's strides in one process, on which `contiguous` and `reshape` depend.
Shape strides_of(const OperatorCall& call, const Signature& signature, size_t result) {
  const Shape sizes = signature.shape_of(signature.results[result].dims);
  const bool names_format =
      call.has("memory_format") && !call.argument("memory_format").isNone() &&
      call.argument("memory_format").toMemoryFormat() != c10::MemoryFormat::Preserve;
  if (signature.results[result].keeps_order && !names_format) {
    for (const at::Tensor& operand : call.operands()) {
      if (operand.sizes() == at::IntArrayRef(sizes)) return dense_strides_of(operand);
    }
  }
  return contiguous_strides(sizes);
}

Shape reduced_dims(const OperatorCall& call) {
  const int64_t count = call.operands()[0].dim();
  Shape dims;
  if (call.has("dim") && !call.argument("dim").isNone()) dims = call.argument("dim").toIntVector();
  for (int64_t& dim : dims) dim = at::maybe_wrap_dim(dim, count);
  if (!dims.empty()) return dims;
  dims.resize(count);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

at::Tensor wide_sum(const at::Tensor& tensor, at::IntArrayRef dims = {}, bool keeps_dims = false) {
  return tensor.sum(dims, keeps_dims, at::toOpMathType(tensor.scalar_type()));
}

}  // namespace

std::optional<at::Tensor> LossTracker::entries_of(const at::Tensor& tensor, int64_t dim,
                                                  const RowOwners& owners) const {
  const Tracked* state = state_of(tensor);
  if (state == nullptr) return take_ranges(tensor, dim, owners.ranges_of(own_));
  if (state->kind == Kind::kRows && state->dim == dim && state->owners == owners)
    return state->local;
  if (state->has_whole()) return take_ranges(state->whole, dim, owners.ranges_of(own_));
  return std::nullopt;
}

at::Tensor LossTracker::sum_of(at::Tensor term, at::IntArrayRef sizes) const {
  return wrap({.kind = Kind::kSum, .local = std::move(term)}, sizes);
}

LossTracker::Results LossTracker::by_rule(const OperatorCall& call) {
  const Tensors& operands = call.operands();
  const std::optional<Signature> signature = call.signature();
  const size_t leader = leader_of(operands);
  const auto rows =
      signature ? row_factor(*signature, leader, *state_of(operands[leader])) : std::nullopt;
  if (!signature || !rows) {
    const bool needs_only_type = call.is({"new_empty", "new_zeros", "new_ones", "new_full"});
    if (!needs_only_type) return std::nullopt;
    const at::Tensor like = at::empty({0}, operands[0].options());
    return Tensors{run_plain(call.on({like}))[0].toTensor()};
  }
  const auto& [factor, owners] = *rows;
  Tensors locals;
  for (size_t index = 0; index < operands.size(); ++index) {
    const Tracked* state = state_of(operands[index]);
    std::optional<at::Tensor> local;
    if (const auto place = place_of(factor, signature->operands[index].dims, *signature)) {
      local = entries_of(operands[index], place->dim, owners.expanded(place->outer, place->inner));
    } else if (state == nullptr || state->has_whole()) {
      local = state != nullptr ? state->whole : operands[index];
    }
    if (!local) return std::nullopt;
    locals.push_back(std::move(*local));
  }
  const auto has_rows = [&](const Signature::Result& result) {
    return place_of(rows->first, result.dims, *signature).has_value();
  };
  if (std::ranges::all_of(signature->results, has_rows)) {
    const Tracked* target = call.info().writes ? state_of(operands[0]) : nullptr;
    if (target != nullptr && !replaces_target_ && !locals[0].is_same(target->local))
      return std::nullopt;
    return rows_by_rule(call, *signature, factor, owners, locals);
  }
  if (wholes_of(operands) || !leaves_sums(call, *signature, factor)) return std::nullopt;
  Tensors sums = run_local(call, locals);
  for (at::Tensor& sum : sums) sum = sum_of(sum, sum.sizes());
  return sums;
}

Tensors LossTracker::rows_by_rule(const OperatorCall& call, const Signature& signature, int factor,
                                  const RowOwners& owners, const Tensors& locals) {
  Signature local = signature;
  local.factors[factor].extent = owners.count_of(own_);
  const auto shape_of = [](const Signature& own, size_t result) {
    return own.shape_of(own.results[result].dims);
  };
  const Tensors results = is_reshape(call) ? Tensors{locals[0].reshape(shape_of(local, 0))}
                                           : run_local(with_local_sizes(call, local), locals);
  Tensors wholes;
  if (const auto operands = wholes_of(call.operands());
      operands && element_count(shape_of(signature, 0)) <= whole_limit_) {
    wholes = is_reshape(call) ? Tensors{(*operands)[0].reshape(shape_of(signature, 0))}
                              : run_local(call, *operands);
  }
  Tracked* const base = state_of(call.operands()[0]);
  if (call.info().writes && !replaces_target_) {
    base->memory->whole_is_stale = wholes.empty();
    // The views of this memory may now require a gradient, which their tracked tensors cannot know.
    if (call.operands()[0].requires_grad() != base->local.requires_grad())
      refuse("it writes what needs a gradient into a view of what needs none");
    return {call.operands()[0]};
  }
  const bool is_view = call.info().kind == OperatorInfo::Kind::kView;
  const Tensors views = is_view ? call.on({meta_like(call.operands()[0])}).run() : Tensors{};
  Tensors tracked(results.size());
  for (size_t index = 0; index < results.size(); ++index) {
    if (!results[index].defined()) continue;
    const Place place = required(place_of(factor, signature.results.at(index).dims, signature));
    Tracked state{.local = results[index],
                  .dim = place.dim,
                  .owners = owners.expanded(place.outer, place.inner),
                  .whole = wholes.empty() ? at::Tensor() : wholes[index]};
    if (state.local.sizes() != at::IntArrayRef(shape_of(local, index)))
      refuse("its call of " + call.info().name + " gives a micro-batch an unexpected shape");
    if (is_view) {
      state.memory = base->memory;
      const bool is_copy = !share_memory(state.local, base->local) ||
                           (!wholes.empty() && !share_memory(state.whole, base->whole));
      state.memory->is_read_only = state.memory->is_read_only || is_copy;
    }
    tracked[index] =
        wrap(std::move(state), shape_of(signature, index),
             is_view ? views[index].strides().vec() : strides_of(call, signature, index));
  }
  return tracked;
}

// States a mean over rows as a sum and a division, in operators that come to the tracker again.
LossTracker::Results LossTracker::rewritten(const OperatorCall& call) {
  const Tensors& operands = call.operands();
  const auto is_rows = [](const at::Tensor& operand) { return is_kind(operand, Kind::kRows); };
  const auto is_other = [&](const at::Tensor& operand) {
    return tracked_impl(operand) != nullptr && !is_rows(operand);
  };
  if (call.info().writes || std::ranges::any_of(operands, is_other)) return std::nullopt;
  // Its parts would make a plain tensor of the whole batch's size.
  if (call.is({"one_hot"}) && call.argument("num_classes").toInt() > 0) {
    const Tracked& rows = *state_of(operands[0]);
    Shape sizes = operands[0].sizes().vec();
    sizes.push_back(call.argument("num_classes").toInt());
    Tracked state{.local = call.on({rows.local}).run()[0], .dim = rows.dim, .owners = rows.owners};
    if (rows.has_whole() && element_count(sizes) <= whole_limit_)
      state.whole = call.on({rows.whole}).run()[0];
    return Tensors{wrap(std::move(state), sizes)};
  }
  const Scope tracking(this);
  if (call.is({"mean"}) && operands[0].is_floating_point() && call.argument("dtype").isNone()) {
    const Shape dims = reduced_dims(call);
    if (std::ranges::count(dims, state_of(operands[0])->dim) == 0) return std::nullopt;
    int64_t count = 1;
    for (const int64_t dim : dims) count *= operands[0].size(dim);
    const bool keeps_dims = call.has("keepdim") && call.argument("keepdim").toBool();
    return Tensors{(wide_sum(operands[0], dims, keeps_dims) / count).to(operands[0].scalar_type())};
  }
  if (call.info().rule == nullptr || !call.has("reduction") ||
      call.argument("reduction").toInt() == at::Reduction::None) {
    return std::nullopt;
  }
  const bool is_mean = call.argument("reduction").toInt() == at::Reduction::Mean;
  if (call.info().is_class_loss && is_mean && operands[0].sizes() != operands[1].sizes())
    return Tensors{class_loss(call)};
  const at::Tensor terms = call.with("reduction", int64_t{at::Reduction::None}).run()[0];
  return Tensors{is_mean ? terms.mean() : terms.sum()};
}

at::Tensor LossTracker::class_loss(const OperatorCall& call) {
  const at::Tensor terms = call.with("reduction", int64_t{at::Reduction::None}).run()[0];
  const Tracked* rows = is_kind(terms, Kind::kRows) ? state_of(terms) : nullptr;
  Tensors weighing(call.operands().begin() + 1, call.operands().end());
  // Nearly every step has this loss, so what is at hand is not tracked.
  const std::optional<Tensors> wholes = rows != nullptr ? wholes_of(weighing) : std::nullopt;
  const Scope scope(wholes ? nullptr : this);
  if (wholes) weighing = *wholes;
  at::Tensor weights = weighing[0].to(at::kLong) != call.argument("ignore_index").toInt();
  if (weighing.size() > 1)
    weights = at::embedding(weighing[1].unsqueeze(1), weighing[0] * weights).squeeze(-1) * weights;
  const at::Tensor count = weights.sum();
  const at::Tensor total = wide_sum(wholes ? rows->local : terms);
  if (const Tracked* state = state_of(count)) {
    if (state->kind == Kind::kSum) label_count_ = state->local;
    return (total / count).to(terms.scalar_type());
  }
  // With no live label the loss is NaN, as in one process, and the gradient zero.
  const at::Tensor is_void = count == 0;
  const at::Tensor loss = (total / count.masked_fill(is_void, 1) + at::where(is_void, NAN, 0.0))
                              .to(terms.scalar_type());
  return wholes ? sum_of(loss, {}) : loss;
}

}  // namespace shardwright
