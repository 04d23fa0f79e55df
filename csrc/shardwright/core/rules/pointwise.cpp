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
  const int64_t count = element_count(signature.shape_of(signature.results[0].dims));
  for (int operand = 0; operand < call.operand_count(); ++operand)
    signature.operands[operand].is_reduced_first = element_count(call.shape(operand)) < count;
  return signature;
}

// With zeros, it is the gradient of a fill with any value.
Signature masked_fill(const Call& call) {
  return call.number("value") == 0 ? linear_in_first(call) : pointwise(call);
}

Signature one_of_two(const Call& call) {
  Signature signature = pointwise(call);
  if (call.operands[1].kind != NumberKind::kFloating ||
      call.operands[2].kind != NumberKind::kFloating)
    return signature;
  signature.operands[1].linearity = signature.operands[2].linearity = Linearity::kAdded;
  return signature;
}

Signature sum_of_two(const Call& call) {
  Signature signature = pointwise(call);
  if (call.operands[0].kind != call.operands[1].kind) return signature;
  mark(signature, call, 0, Linearity::kAdded);
  mark(signature, call, 1, Linearity::kAdded);
  // A mean that is taken from its own features would otherwise leave one more sum of their size.
  const Shape result = signature.shape_of(signature.results[0].dims);
  for (const int operand : {0, 1}) {
    const Shape& own = call.shape(operand);
    signature.operands[operand].is_reduced_first =
        !own.empty() && own.back() == 1 && result.back() > 1;
  }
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
      call.operands[1].kind == NumberKind::kFloating &&
      call.operands[0].element_size >= call.operands[1].element_size) {
    signature.operands[0].linearity = signature.operands[1].linearity = Linearity::kMoved;
  }
  return signature;
}

// x.new_zeros(size) is laid out like x in the leading dimensions that they have in common, which
// are most likely its rows, heads or tokens. The rest is whole.
Signature new_tensor(const Call& call) {
  const Shape size = required(call.integers("size"));
  Signature signature;
  const FactorDims dims = signature.add_dims(call.shape(0));
  FactorDims made;
  bool is_common = size.size() == dims.size();
  for (size_t dim = 0; dim < size.size(); ++dim) {
    is_common = is_common && size[dim] == call.shape(0)[dim];
    made.push_back(is_common ? dims[dim]
                             : FactorList{signature.add_factor(size[dim], Splitting::kNever)});
  }
  signature.operands = {{dims, Linearity::kNone, false}};
  signature.results = {{made}};
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (dim >= made.size() || made[dim] != dims[dim]) signature.keep_whole(dims[dim]);
  }
  signature.pass_local_shape("size", signature.results[0].dims);
  return signature;
}

Signature two_results(const Call& call) {
  Signature signature = pointwise(call);
  covered_if(std::ranges::none_of(call.operands, &OperandType::written));
  signature.results.push_back(signature.results[0]);
  return signature;
}

// Dividing integers by zero is an error.
Signature whole_division(const Call& call) {
  Signature signature = pointwise(call);
  const auto is_integer = [](const OperandType& type) { return type.kind <= NumberKind::kInteger; };
  if (std::ranges::all_of(call.operands, is_integer)) {
    signature.operands[call.operand("other").value_or(0)].may_be_refused = true;
  }
  return signature;
}

}  // namespace

Signature pointwise(const Call& call) {
  Shape shape;
  for (const OperandType& operand : call.operands)
    shape = broadcast_shapes(std::move(shape), operand.shape);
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
  static const Rule rule{pointwise, "any"};
  return rule;
}

void add_pointwise_rules(RuleTable& rules) {
  rules.begin_family("Pointwise");
  const char* const linear = "any; a pending sum passes";
  rules.add({"add.Tensor", "sub.Tensor", "rsub.Tensor"},
            {sum_of_two, "any; pending sums pass together"});
  rules.add({"mul.Tensor", "mul.Scalar"}, {product, linear});
  rules.add(
      {"neg.", "div.Tensor", "div.Scalar", "gelu_backward.", "silu_backward.", "tanh_backward.",
       "sigmoid_backward.", "threshold_backward.", "native_dropout_backward.", "elu_backward.",
       "leaky_relu_backward.", "hardtanh_backward.", "softplus_backward.", "mish_backward."},
      {linear_in_first, linear});
  rules.add({"masked_fill.Scalar"},
            {masked_fill, "any; a pending sum passes a fill with zeros", true});
  rules.add({"where.self"}, {one_of_two, "any; pending sums pass together"});
  rules.add({"clone.", "alias", "detach", "lift_fresh"},
            {same_values, "any; anything pending passes"});
  rules.add({"_to_copy."}, {cast, "any; anything pending passes to a wider floating type"});
  rules.add({"copy."}, {copy, "as the target is"});
  rules.add({"empty_like.", "zeros_like.", "ones_like.", "full_like.", "fill.Scalar", "fill.Tensor",
             "zero."},
            {ignores_first, "any"});
  rules.add({"new_empty.", "new_zeros.", "new_ones.", "new_full.", "new_empty_strided."},
            {new_tensor, "the leading ones whose extents stay"});
  rules.add({"div.Tensor_mode", "floor_divide", "fmod", "remainder"}, {whole_division, "any"});
  rules.add({"frexp.Tensor", "_prelu_kernel_backward."}, {two_results, "any"});
  // Element-wise, though PyTorch does not tag them so.
  rules.add({"masked_fill",
             "gelu",
             "elu_backward",
             "leaky_relu",
             "leaky_relu_backward",
             "hardtanh_backward",
             "hardsigmoid_backward",
             "hardswish",
             "hardswish_backward",
             "softplus_backward",
             "mish_backward",
             "hardshrink_backward",
             "softshrink_backward",
             "log_sigmoid.",
             "_prelu_kernel",
             "_conj",
             "_conj_physical",
             "_neg_view",
             "complex",
             "polar",
             "heaviside",
             "rsub.Scalar",
             "polygamma",
             "isin.Tensor_Scalar",
             "__lshift__",
             "__rshift__",
             "__ilshift__",
             "__irshift__"},
            pointwise_rule());
  rules.begin_family("Random numbers");
  rules.add({"uniform.", "normal.", "exponential.", "cauchy.", "log_normal.", "geometric.",
             "random", "rand_like", "randn_like", "randint_like", "bernoulli.float", "bernoulli.p"},
            {ignores_first, "any"});
  rules.add({"bernoulli.", "bernoulli.Tensor", "normal.Tensor_float", "normal.float_Tensor",
             "normal.Tensor_Tensor"},
            pointwise_rule().may_refuse_values());
  rules.add({"native_dropout."}, {two_results, "any"});
}

}  // namespace shardwright
