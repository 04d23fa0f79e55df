#include <cmath>

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

// No `dim`, or an empty list, means every dimension.
std::vector<bool> reduced_dims(const Call& call) {
  const Shape listed = call.integers("dim").value_or(Shape{});
  std::vector<bool> reduced(call.dim_count(0), listed.empty());
  if (call.dim_count(0) == 0) return reduced;
  for (const int64_t dim : listed) reduced[wrap_dim(dim, call.dim_count(0))] = true;
  return reduced;
}

// Without `reduce`, the reduced dimensions must be whole.
Signature reduction(const Call& call, std::optional<ReduceOp> reduce, int result_count = 1) {
  covered_if(call.operand_count() == 1);
  Signature signature;
  const FactorDims dims = signature.add_dims(call.shape(0));
  const std::vector<bool> reduced = reduced_dims(call);
  FactorDims kept;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (!reduced[dim]) {
      kept.push_back(dims[dim]);
      continue;
    }
    if (!reduce) signature.keep_whole(dims[dim]);
    if (call.flag("keepdim")) kept.emplace_back();
  }
  signature.operands = {{dims}};
  signature.results.assign(result_count, {kept, reduce.value_or(ReduceOp::kSum)});
  return signature;
}

Signature sum(const Call& call) {
  Signature signature = reduction(call, ReduceOp::kSum);
  const NumberKind kind = call.operands[0].kind;
  if (kind != NumberKind::kBoolean && call.kind("dtype").value_or(kind) == kind) {
    signature.operands[0].linearity = Linearity::kScaled;
  }
  return signature;
}

Signature extremum(const Call& call, ReduceOp reduce) {
  // PyTorch refuses an empty reduction, which a rank with an empty shard could not tell apart.
  covered_if(element_count(call.shape(0)) > 0 && call.operands[0].kind != NumberKind::kComplex);
  return reduction(call, reduce);
}

Signature logical(const Call& call, ReduceOp reduce) {
  covered_if(call.integers("dim") != Shape{});
  return reduction(call, reduce);
}

Signature vector_norm(const Call& call) {
  covered_if(element_count(call.shape(0)) > 0);
  const double order = call.number("ord").value_or(2);
  if (order == 2) return reduction(call, ReduceOp::kNorm);
  if (order == 0 || order == 1) return reduction(call, ReduceOp::kSum);
  if (std::isinf(order) && order > 0) return reduction(call, ReduceOp::kMax);
  return reduction(call, std::nullopt);
}

// Every operand has one shape, and the operator works along `dim`.
Signature along_dim(const Call& call, int result_count = 1) {
  Signature signature;
  const FactorDims dims = signature.add_dims(call.shape(0));
  for (const int64_t dim : required(call.integers(call.integers("dims") ? "dims" : "dim"))) {
    signature.keep_whole(dims[wrap_dim(dim, call.dim_count(0))]);
  }
  for (const OperandType& operand : call.operands) {
    covered_if(!operand.written || call.operand_count() == 1);
    signature.operands.push_back({dims});
  }
  signature.results.assign(result_count, {dims});
  return signature;
}

Signature softmax_backward(const Call& call) {
  Signature signature = along_dim(call);
  signature.operands[0].linearity = Linearity::kScaled;
  return signature;
}

Signature top_k(const Call& call) {
  Signature signature = along_dim(call, 2);
  const int kept = signature.add_factor(required(call.integer("k")), Splitting::kNever);
  const int dim = wrap_dim(required(call.integer("dim")), call.dim_count(0));
  for (Signature::Result& result : signature.results) result.dims[dim] = {kept};
  return signature;
}

Signature triangle(const Call& call) {
  covered_if(call.dim_count(0) >= 2);
  Signature signature = pointwise(call);
  const FactorDims dims = signature.results[0].dims;
  signature.keep_whole(dims[dims.size() - 2]);
  signature.keep_whole(dims.back());
  return signature;
}

}  // namespace

void add_reduction_rules(RuleTable& rules) {
  rules.add({"sum", "mean"}, sum);
  rules.add({"amax", "max."}, [](const Call& call) { return extremum(call, ReduceOp::kMax); });
  rules.add({"amin", "min."}, [](const Call& call) { return extremum(call, ReduceOp::kMin); });
  rules.add({"prod"}, [](const Call& call) { return reduction(call, ReduceOp::kProduct); });
  rules.add({"all"}, [](const Call& call) { return logical(call, ReduceOp::kAll); });
  rules.add({"any"}, [](const Call& call) { return logical(call, ReduceOp::kAny); });
  rules.add({"linalg_vector_norm"}, Rule{vector_norm, true});
  rules.add({"argmax", "argmin", "logsumexp", "var.correction", "std.correction"},
            [](const Call& call) { return reduction(call, std::nullopt); });
  rules.add({"max.dim", "min.dim", "var_mean.correction", "std_mean.correction"},
            [](const Call& call) { return reduction(call, std::nullopt, 2); });
  rules.add({"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "flip"},
            [](const Call& call) { return along_dim(call); });
  rules.add({"_softmax_backward_data", "_log_softmax_backward_data"}, softmax_backward);
  rules.add({"sort.", "sort.stable"}, [](const Call& call) { return along_dim(call, 2); });
  rules.add({"topk"}, top_k);
  rules.add({"tril", "triu"}, triangle);
}

}  // namespace shardwright
