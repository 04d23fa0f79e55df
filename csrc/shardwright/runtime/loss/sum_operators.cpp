// The operators of a loss that come after a sum over rows: linear ones, and those for the tape.

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/ScalarOps.h>
#include <ATen/TensorOperators.h>

#include "shardwright/runtime/loss/tracker.h"
#include "shardwright/runtime/tensor/impl.h"

namespace shardwright {
namespace {

bool is_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

const OperatorInfo& operator_named(const char* name, const char* overload) {
  return info_of(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
}

// Writes `sum + 1` with a tensor of the sum's type, since the rule takes only terms of one kind.
OperatorCall with_tensor_terms(const OperatorCall& call) {
  if (!call.is({"add", "sub", "rsub"})) return call;
  torch::jit::Stack arguments = call.arguments();
  for (size_t index = 0; index < 2; ++index) {
    const c10::IValue& other = arguments[1 - index];
    if (!other.isTensor() || !is_kind(other.toTensor(), Tracked::Kind::kSum)) continue;
    const at::Tensor sum = other.toTensor();
    c10::IValue& term = arguments[index];
    if (!sum.is_floating_point()) continue;
    if (!term.isTensor() || is_number(term.toTensor())) {
      const at::Scalar number = term.isTensor() ? term.toTensor().item() : term.toScalar();
      term = at::full({}, number, sum.options());
    } else if (tracked_impl(term.toTensor()) == nullptr && !term.toTensor().is_floating_point()) {
      term = term.toTensor().to(sum.scalar_type());
    }
  }
  if (!arguments[1].isTensor()) return call;
  const std::string& name = call.info().handle.operator_name().name;
  return {operator_named(name.c_str(), "Tensor"), std::move(arguments)};
}

bool are_same(const at::Tensor& first, const at::Tensor& second) {
  return first.unsafeGetTensorImpl() == second.unsafeGetTensorImpl();
}

}  // namespace

at::Tensor LossTracker::term_of(const at::Tensor& constant, const at::Tensor& divisor) const {
  if (divisor.defined()) return constant * divisor;
  if (constant.is_floating_point() || constant.is_complex()) return constant * share_;
  return own_ == rows_.first() ? constant : at::zeros_like(constant);
}

// A count that is not known yet can divide the finished gradients instead.
LossTracker::Results LossTracker::defer_division(const OperatorCall& call) {
  const Tensors& operands = call.operands();
  if (!call.is({"div"}) || call.has("rounding_mode") || operands.size() != 2 ||
      !is_kind(operands[0], Kind::kSum) || !is_kind(operands[1], Kind::kSum)) {
    return std::nullopt;
  }
  const Tracked& sum = *state_of(operands[0]);
  const Tracked& count = *state_of(operands[1]);
  if (sum.divisor.defined() || count.divisor.defined() || count.local.requires_grad() ||
      count.local.dim() > 0 || !sum.local.is_floating_point()) {
    return std::nullopt;
  }
  return Tensors{
      wrap({.kind = Kind::kSum, .local = sum.local, .divisor = count.local}, operands[0].sizes())};
}

LossTracker::Results LossTracker::pass_sums(const OperatorCall& given) {
  if (Results results = defer_division(given)) return results;
  const OperatorCall call = with_tensor_terms(given);
  const std::optional<Signature> signature = call.signature();
  if (!signature || signature->results.empty()) return std::nullopt;
  Tensors locals = call.operands();
  std::vector<size_t> sums;
  for (size_t index = 0; index < locals.size(); ++index) {
    const Tracked* state = state_of(call.operands()[index]);
    if (state == nullptr) continue;
    if (state->kind != Kind::kSum && !state->has_whole()) return std::nullopt;
    locals[index] = state->kind == Kind::kSum ? state->local : state->whole;
    if (state->kind == Kind::kSum) sums.push_back(index);
  }
  const Tracked& first = *state_of(call.operands()[sums[0]]);
  const Linearity linearity = signature->operands[sums[0]].linearity;
  if (!signature->operands[sums[0]].is_read && sums.size() == 1 && !call.info().writes) {
    const at::Tensor like = at::empty(call.operands()[0].sizes(), call.operands()[0].options());
    return Tensors{run_plain(call.on({like}))[0].toTensor()};
  }
  const auto fits = [&](size_t index) {
    return signature->operands[index].linearity == linearity &&
           are_same(state_of(call.operands()[index])->divisor, first.divisor);
  };
  const bool are_added = linearity == Linearity::kAdded || linearity == Linearity::kMoved;
  if (!(are_added || (linearity == Linearity::kScaled && sums.size() == 1)) ||
      !std::ranges::all_of(sums, fits)) {
    return std::nullopt;
  }
  for (size_t index = 0; index < locals.size(); ++index) {
    const Linearity own = signature->operands[index].linearity;
    const bool is_term = own == Linearity::kBias || (are_added && own == linearity);
    if (is_term && std::ranges::count(sums, index) == 0)
      locals[index] = term_of(locals[index], first.divisor);
  }
  return run_on_terms(call, locals, first);
}

Tensors LossTracker::run_on_terms(const OperatorCall& call, const Tensors& locals,
                                  const Tracked& first) const {
  // What is not divided yet may be too large for a narrow type.
  const bool stays_wide =
      first.divisor.defined() && call.is({"_to_copy"}) && !call.argument("dtype").isNone();
  const at::ScalarType type = stays_wide ? call.argument("dtype").toScalarType() : at::kFloat;
  Tensors results = run_local(
      stays_wide ? call.with("dtype", at::promote_types(type, first.local.scalar_type())) : call,
      locals);
  for (at::Tensor& result : results) {
    Tracked state{.kind = Kind::kSum, .local = result, .divisor = first.divisor};
    if (call.info().kind == OperatorInfo::Kind::kView) state.memory = first.memory;
    result = at::detail::make_tensor<TrackedImpl>(
        std::move(state), use_, result.sizes(), result.strides(),
        stays_wide ? c10::scalarTypeToTypeMeta(type) : result.dtype(), result.device());
  }
  return results;
}

int LossTracker::tape_value(const at::Tensor& tensor, const std::string& reader) {
  const auto add_sum = [&](const at::Tensor& term, const at::Tensor& like) {
    return tape_->add_input(
        {.piece = term, .shape = like.sizes().vec(), .type = like.scalar_type(), .reader = reader},
        like);
  };
  Tracked* const state = state_of(tensor);
  if (state == nullptr) {
    if (!tensor.requires_grad() && distributed_impl(tensor) == nullptr)
      return tape_->add_constant(tensor);
    // As a sum, a parameter gets its gradient in the second pass, like any activation.
    return add_sum(term_of(tensor.to(at::toOpMathType(tensor.scalar_type()))), tensor);
  }
  if (state->value >= 0) return state->value;
  if (state->has_whole()) return tape_->add_constant(state->whole);
  state->memory->is_read_only = true;
  if (state->kind == Kind::kRows) {
    return state->value =
               tape_->add_input({state->local, tensor.sizes().vec(), tensor.scalar_type(),
                                 state->dim, state->owners.ranges_of(own_), reader},
                                tensor);
  }
  if (!state->divisor.defined()) return state->value = add_sum(state->local, tensor);
  const at::AutoGradMode gradients(true);
  const at::Tensor& sum = state->local;
  const OperatorCall division(operator_named("aten::div", "Tensor"), {sum, state->divisor});
  const int quotient =
      tape_->add_call(division, {add_sum(sum, sum), add_sum(state->divisor, state->divisor)})[0];
  const OperatorCall cast(operator_named("aten::to", "dtype"),
                          {sum, tensor.scalar_type(), false, false, c10::IValue()});
  return state->value = tape_->add_call(cast, {quotient})[0];
}

Tensors LossTracker::join(const OperatorCall& call) {
  const Tensors& operands = call.operands();
  std::vector<int> values;
  for (const at::Tensor& operand : operands)
    values.push_back(tape_value(operand, call.info().name));
  if (call.info().writes && replaces_target_) {
    const OperatorCall copy(operator_named("aten::clone", ""), {operands[0], c10::IValue()});
    const at::AutoGradMode gradients(true);
    values[0] = tape_->add_call(copy, {values[0]})[0];
  }
  const auto leader = std::ranges::find_if(
      operands, [](const at::Tensor& operand) { return tracked_impl(operand) != nullptr; });
  c10::Device device = leader->device();
  for (const c10::IValue& argument : call.arguments()) {
    if (argument.isDevice()) device = argument.toDevice();
  }
  Tensors results;
  for (const int value : tape_->add_call(call, values)) {
    at::Tensor& result = results.emplace_back();
    if (value < 0) continue;
    const at::Tensor meta = tape_->meta(value);
    Tracked state{.kind = Kind::kJoined, .local = meta, .value = value};
    if (share_memory(meta, tape_->meta(values[0])) && !(call.info().writes && replaces_target_)) {
      const Tracked* base = state_of(operands[0]);
      if (base != nullptr) state.memory = base->memory;
    }
    result = at::detail::make_tensor<TrackedImpl>(std::move(state), use_, meta.sizes(),
                                                  meta.strides(), meta.dtype(), device);
  }
  return results;
}

}  // namespace shardwright
