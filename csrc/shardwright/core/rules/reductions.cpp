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
  // Bytes give bytes, which a pending `all` or `any` cannot stand for.
  if (call.operands[0].kind == NumberKind::kInteger)
    reduce = reduce == ReduceOp::kAll ? ReduceOp::kMin : ReduceOp::kMax;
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

// The kernels of these refuse an empty shard, or warn of one.
Rule over_whole_dims(int result_count) {
  const auto describe = [=](const Call& call) {
    Signature signature = reduction(call, std::nullopt, result_count);
    signature.forbid_empty_shards();
    return signature;
  };
  return {describe, "all that is not reduced"};
}

Rule pending_in(ReduceOp reduce, Signature (*describe)(const Call&, ReduceOp)) {
  return {[=](const Call& call) { return describe(call, reduce); },
          std::string("any; leaves a pending ") + to_string(reduce)};
}

Signature plain_reduction(const Call& call, ReduceOp reduce) { return reduction(call, reduce); }

Signature both_extrema(const Call& call) {
  Signature signature = extremum(call, ReduceOp::kMin);
  signature.results.push_back({signature.results[0].dims, ReduceOp::kMax});
  signature.forbid_empty_shards();
  return signature;
}

// With equal limits, the bins would depend on each shard's extremes.
Signature histogram(const Call& call) {
  covered_if(call.operand_count() == 1 && call.number("min") < call.number("max") &&
             call.integer("bins") > 0);
  Signature signature;
  signature.operands = {{signature.add_dims(call.shape(0))}};
  signature.results = {{signature.add_dims({required(call.integer("bins"))}, Splitting::kNever)}};
  return signature;
}

}  // namespace

void add_reduction_rules(RuleTable& rules) {
  rules.begin_family("Reductions");
  rules.add({"sum", "mean"}, {sum, "any; leaves a pending sum, and one passes"});
  rules.add({"nansum", "count_nonzero"}, pending_in(ReduceOp::kSum, plain_reduction));
  rules.add({"histc."}, {histogram, "any; leaves a pending sum", true});
  rules.add({"amax", "max."}, pending_in(ReduceOp::kMax, extremum));
  rules.add({"amin", "min."}, pending_in(ReduceOp::kMin, extremum));
  rules.add({"aminmax."}, {both_extrema, "any; leaves a pending min and max"});
  rules.add({"prod"}, pending_in(ReduceOp::kProduct, plain_reduction));
  rules.add({"all"}, pending_in(ReduceOp::kAll, logical));
  rules.add({"any"}, pending_in(ReduceOp::kAny, logical));
  rules.add({"linalg_vector_norm"}, {vector_norm, "any; leaves a pending norm", true});
  rules.add({"argmax", "argmin", "logsumexp", "var.correction", "std.correction"},
            over_whole_dims(1));
  rules.add({"max.dim", "min.dim", "median.dim", "nanmedian.dim", "mode.", "kthvalue.",
             "var_mean.correction", "std_mean.correction"},
            over_whole_dims(2));
}

}  // namespace shardwright
