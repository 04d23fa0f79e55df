#include <algorithm>

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

// Sums of booleans saturate, so nothing is linear in them.
void mark(Signature& signature, const Call& call, std::optional<int> operand, Linearity linearity) {
  if (operand && call.operands[*operand].kind != NumberKind::kBoolean) {
    signature.operands[*operand].linearity = linearity;
  }
}

Signature linear_in_first(const Call& call) {
  Signature signature = pointwise(call);
  mark(signature, call, 0, Linearity::kScaled);
  return signature;
}

Signature product(const Call& call) {
  Signature signature = linear_in_first(call);
  mark(signature, call, call.operand("other"), Linearity::kScaled);
  return signature;
}

Signature sum_of_two(const Call& call) {
  Signature signature = pointwise(call);
  if (call.operands[0].kind != call.operands[1].kind) return signature;
  mark(signature, call, 0, Linearity::kAdded);
  mark(signature, call, 1, Linearity::kAdded);
  return signature;
}

Signature same_values(const Call& call) {
  Signature signature = pointwise(call);
  signature.operands[0].linearity = Linearity::kMoved;
  return signature;
}

// Rounding each share to an integer is not rounding their sum.
Signature cast(const Call& call) {
  const NumberKind from = call.operands[0].kind;
  const bool stays_floating = from == NumberKind::kFloating && call.kind("dtype") == from;
  return stays_floating || !call.kind("dtype") ? same_values(call) : pointwise(call);
}

Signature ignores_first(const Call& call) {
  Signature signature = pointwise(call);
  signature.operands[0].is_read = false;
  return signature;
}

Signature copy(const Call& call) {
  Signature signature = ignores_first(call);
  if (call.operands[0].kind == NumberKind::kFloating &&
      call.operands[1].kind == NumberKind::kFloating) {
    signature.operands[0].linearity = signature.operands[1].linearity = Linearity::kMoved;
  }
  return signature;
}

// x.new_zeros(size) is laid out like x if it has x's shape, and is whole otherwise.
Signature new_tensor(const Call& call) {
  const Shape size = required(call.integers("size"));
  const bool same_shape = size == call.shape(0);
  Signature signature;
  const FactorDims dims =
      signature.add_dims(call.shape(0), same_shape ? Splitting::kAny : Splitting::kNever);
  signature.operands = {{dims, Linearity::kNone, false}};
  signature.results = {{same_shape ? dims : signature.add_dims(size)}};
  signature.pass_local_shape("size", signature.results[0].dims);
  return signature;
}

}  // namespace

Signature pointwise(const Call& call) {
  Shape shape;
  for (const OperandType& operand : call.operands) {
    if (operand.shape.size() > shape.size()) {
      shape.insert(shape.begin(), operand.shape.size() - shape.size(), 1);
    }
    const size_t skipped = shape.size() - operand.shape.size();
    for (size_t dim = 0; dim < operand.shape.size(); ++dim) {
      if (shape[skipped + dim] == 1) shape[skipped + dim] = operand.shape[dim];
    }
  }
  Signature signature;
  FactorDims dims = signature.add_dims(shape);
  for (const OperandType& operand : call.operands) {
    covered_if(!operand.written || operand.shape == shape);
    signature.operands.push_back({signature.broadcast(operand.shape, dims)});
  }
  signature.results.push_back({std::move(dims), ReduceOp::kSum, true});
  return signature;
}

const Rule& pointwise_rule() {
  static const Rule rule{pointwise};
  return rule;
}

void add_pointwise_rules(RuleTable& rules) {
  rules.add({"add.Tensor", "sub.Tensor", "rsub.Tensor"}, sum_of_two);
  rules.add({"mul.Tensor", "mul.Scalar"}, product);
  rules.add(
      {"neg.", "div.Tensor", "div.Scalar", "gelu_backward.", "silu_backward.", "tanh_backward.",
       "sigmoid_backward.", "threshold_backward.", "native_dropout_backward."},
      linear_in_first);
  rules.add({"clone.", "alias", "detach", "lift_fresh"}, same_values);
  rules.add({"_to_copy."}, cast);
  rules.add({"copy."}, copy);
  rules.add({"empty_like.", "zeros_like.", "ones_like.", "full_like.", "fill.Scalar", "fill.Tensor",
             "zero.", "uniform.", "normal.", "rand_like.", "randn_like.", "bernoulli.float",
             "bernoulli.p"},
            ignores_first);
  rules.add({"new_empty.", "new_zeros.", "new_ones.", "new_full.", "new_empty_strided."},
            new_tensor);
  // Element-wise, though PyTorch does not tag them so.
  rules.add({"masked_fill", "where.self", "gelu", "elu_backward", "leaky_relu",
             "leaky_relu_backward", "hardtanh_backward", "hardsigmoid_backward", "hardswish",
             "hardswish_backward", "softplus_backward", "mish_backward", "floor_divide", "_conj",
             "_neg_view", "complex", "polar"},
            pointwise);
}

}  // namespace shardwright
