// Operators that work along some dimensions, and treat each index of the others apart.

#include <algorithm>

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

Shape listed_dims(const Call& call) {
  Shape dims = required(call.integers(call.integers("dims") ? "dims" : "dim"));
  covered_if(!dims.empty());
  return dims;
}

Rule along_dim(size_t result_count, Linearity linearity = Linearity::kNone) {
  const auto describe = [=](const Call& call) {
    Signature signature = alike_except(call, listed_dims(call), {result_count, call.shape(0)});
    signature.operands[0].linearity = linearity;
    return signature;
  };
  return {describe, "all but `dim`"};
}

// The results' extents along `dim` are the operator's to say. Its kernel may refuse empty shards.
Signature resizing_dim(const Call& call) {
  std::vector<Shape> shapes;
  for (const std::optional<ResultType>& result : required(call.infer_results())) {
    shapes.push_back(required(result).shape);
  }
  Signature signature = alike_except(call, listed_dims(call), shapes);
  signature.forbid_empty_shards();
  return signature;
}

Signature top_k(const Call& call) {
  Shape shape = call.shape(0);
  shape[wrap_dim(required(call.integer("dim")), call.dim_count(0))] = required(call.integer("k"));
  return alike_except(call, listed_dims(call), {shape, shape});
}

Signature triangle(const Call& call) {
  Signature signature = alike_except(call, {-2, -1}, {call.shape(0)});
  signature.operands[0].linearity = Linearity::kScaled;
  return signature;
}

// `dim` is the one dimension that is not reduced.
Signature renorm(const Call& call) {
  Shape others;
  const int kept = wrap_dim(required(call.integer("dim")), call.dim_count(0));
  for (int dim = 0; dim < call.dim_count(0); ++dim) {
    if (dim != kept) others.push_back(dim);
  }
  return alike_except(call, others, {call.shape(0)});
}

Signature search_sorted(const Call& call) {
  static const Rule shared_sequence = notation_rule("S,...,S->...");
  static const Rule own_sequences = notation_rule("...S,...q,...S->...q");
  if (call.dim_count(0) == 1) return shared_sequence.describe(call);
  // Unlike most batches, these do not broadcast.
  covered_if(call.dim_count(0) > 1 && call.operand_count() > 1 &&
             call.dim_count(1) == call.dim_count(0) &&
             std::equal(call.shape(0).begin(), call.shape(0).end() - 1, call.shape(1).begin()));
  return own_sequences.describe(call);
}

}  // namespace

Signature alike_except(const Call& call, const Shape& whole_dims,
                       const std::vector<Shape>& results) {
  std::vector<Shape> shapes;
  for (const OperandType& operand : call.operands) {
    // Only the first operand is ever written in place. Any other is an `out=` argument.
    covered_if(!operand.written || shapes.empty());
    shapes.push_back(operand.shape);
  }
  shapes.insert(shapes.end(), results.begin(), results.end());
  Signature signature;
  const FactorDims first = signature.add_dims(shapes[0]);
  for (const int64_t dim : whole_dims)
    signature.keep_whole(first[wrap_dim(dim, call.dim_count(0))]);
  for (size_t index = 0; index < shapes.size(); ++index) {
    covered_if(shapes[index].size() == first.size());
    FactorDims dims = first;
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      if (shapes[index][dim] == shapes[0][dim]) continue;
      signature.keep_whole(first[dim]);
      dims[dim] = {signature.add_factor(shapes[index][dim], Splitting::kNever)};
    }
    if (index < call.operands.size()) {
      signature.operands.push_back({std::move(dims)});
    } else {
      signature.results.push_back({std::move(dims)});
    }
  }
  return signature;
}

void add_scan_rules(RuleTable& rules) {
  rules.begin_family("Softmax, scans and sorting");
  rules.add({"_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp"},
            along_dim(1));
  rules.add({"_softmax_backward_data", "_log_softmax_backward_data"},
            along_dim(1, Linearity::kScaled));
  rules.add({"flip", "roll"}, along_dim(1, Linearity::kMoved));
  rules.add({"sort.", "sort.stable", "cummax", "cummin"}, along_dim(2));
  rules.add({"topk"}, {top_k, "all but `dim`"});
  rules.add({"glu.", "glu_backward.", "_fft_r2c.", "_fft_c2r.", "_fft_c2c."},
            {resizing_dim, "all but `dim`"});
  rules.add({"tril", "triu"}, {triangle, "all but the last two"});
  rules.add({"renorm."}, {renorm, "`dim`"});
  rules.add({"searchsorted.Tensor"},
            Rule{search_sorted, "the batch, and the values"}.may_refuse_values());
  rules.add({"bucketize.Tensor", "isin.Tensor_Tensor"}, notation_rule("...,*->..."));
}

}  // namespace shardwright
