// Operators that read or write elements by index. The dimension that is indexed stays whole.

#include <algorithm>

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

Signature embedding(const Call& call) {
  covered_if(call.dim_count(0) == 2 && !call.flag("sparse"));
  // Frequencies are counted over all indices.
  const Splitting indices = call.flag("scale_grad_by_freq") ? Splitting::kNever : Splitting::kAny;
  const Splitting rows = indices == Splitting::kAny ? Splitting::kContiguous : Splitting::kNever;
  Signature signature;
  const int row = signature.add_factor(call.shape(0)[0], rows);
  const int column = signature.add_factor(call.shape(0)[1]);
  FactorDims dims = signature.add_dims(call.shape(1), indices);
  signature.operands = {{{{row}, {column}}}, {dims}};
  dims.push_back({column});
  signature.results = {{dims}};
  return signature;
}

Signature::Operand index_operand(FactorDims dims) {
  Signature::Operand operand{std::move(dims)};
  operand.may_be_refused = true;
  return operand;
}

// A tensor, the indices into it, and the shape of the elements that they pick.
struct Lookup {
  Signature signature;
  FactorDims picked;
};

Lookup lookup_along_dim(const Call& call) {
  covered_if(call.operand_count() >= 2 && call.dim_count(1) <= 1);
  Lookup lookup;
  Signature& signature = lookup.signature;
  lookup.picked = signature.add_dims(call.shape(0));
  const int dim = wrap_dim(required(call.integer("dim")), call.dim_count(0));
  const FactorDims index = signature.add_dims(call.shape(1), Splitting::kNever);
  signature.keep_whole(lookup.picked[dim]);
  signature.operands = {{lookup.picked}, index_operand(index)};
  lookup.picked[dim] = index.empty() ? FactorList{} : index[0];
  return lookup;
}

Lookup lookup_by_tensors(const Call& call) {
  const std::vector<int> indices = call.operand_list("indices");
  covered_if(std::ssize(indices) <= call.dim_count(0));
  Call indices_alone;
  std::vector<size_t> indexed_dims;
  for (size_t dim = 0; dim < indices.size(); ++dim) {
    if (indices[dim] < 0) continue;
    // A mask, boolean or of bytes, gives a shape that depends on its values.
    covered_if(call.operands[indices[dim]].element_size > 1);
    indices_alone.operands.push_back(call.operands[indices[dim]]);
    indexed_dims.push_back(dim);
  }
  covered_if(!indexed_dims.empty());
  Lookup lookup{pointwise(indices_alone), {}};
  Signature& signature = lookup.signature;
  for (Signature::FactorInfo& factor : signature.factors) factor.splitting = Splitting::kNever;
  for (Signature::Operand& operand : signature.operands) operand.may_be_refused = true;
  const FactorDims dims = signature.add_dims(call.shape(0));
  signature.operands.insert(signature.operands.begin(), {dims});
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (std::ranges::binary_search(indexed_dims, dim)) {
      signature.keep_whole(dims[dim]);
    } else {
      lookup.picked.push_back(dims[dim]);
    }
  }
  const bool adjacent = indexed_dims.back() - indexed_dims.front() + 1 == indexed_dims.size();
  const FactorDims& looked_up = signature.results[0].dims;
  lookup.picked.insert(
      lookup.picked.begin() + static_cast<ptrdiff_t>(adjacent ? indexed_dims.front() : 0),
      looked_up.begin(), looked_up.end());
  return lookup;
}

Signature reading(Lookup lookup) {
  lookup.signature.operands[0].linearity = Linearity::kMoved;
  lookup.signature.results = {{lookup.picked}};
  return std::move(lookup.signature);
}

// The target and the values that are added to it are the terms of a sum.
void mark_as_sum(Signature& signature, const Call& call) {
  if (call.operands[0].kind == NumberKind::kBoolean) return;
  signature.operands.front().linearity = signature.operands.back().linearity = Linearity::kAdded;
}

// The values, if they are a tensor, are the last operand.
Signature writing(Lookup lookup, const Call& call, bool adds) {
  Signature& signature = lookup.signature;
  if (std::ssize(signature.operands) < call.operand_count()) {
    covered_if(!call.operands.back().written);
    signature.operands.push_back({signature.broadcast(call.operands.back().shape, lookup.picked)});
  }
  if (adds) mark_as_sum(signature, call);
  signature.results = {{signature.operands[0].dims, ReduceOp::kSum, true}};
  return std::move(signature);
}

// These values are one number, or have the picked shape; they do not broadcast.
Signature writing_along_dim(const Call& call, bool adds) {
  Lookup lookup = lookup_along_dim(call);
  covered_if(call.operand_count() == 2 || (call.operand("value") && call.dim_count(2) == 0) ||
             call.shape(2) == lookup.signature.shape_of(lookup.picked));
  return writing(std::move(lookup), call, adds);
}

// x[mask] = 0 treats each element apart.
Signature masked_put(const Call& call) {
  covered_if(call.operand_count() == 3 && call.operand_list("indices").size() == 1 &&
             call.dim_count(2) == 0 && call.dim_count(1) <= call.dim_count(0));
  Signature signature;
  const FactorDims dims = signature.add_dims(call.shape(0));
  signature.operands = {{dims}, {{dims.begin(), dims.begin() + call.dim_count(1)}}, {}};
  // A flat ragged shard would need a flat mask.
  signature.results = {{dims, ReduceOp::kSum, call.dim_count(1) == call.dim_count(0)}};
  return signature;
}

Signature put(const Call& call) {
  covered_if(call.operand_count() > 1);
  if (call.operands[1].kind == NumberKind::kBoolean) return masked_put(call);
  return writing(lookup_by_tensors(call), call, call.flag("accumulate"));
}

Signature gather(const Call& call) {
  covered_if(call.operand_count() == 2 && !call.flag("sparse_grad"));
  Signature signature = alike_except(call, {required(call.integer("dim"))}, {});
  signature.operands[0].linearity = Linearity::kMoved;
  signature.operands[1].may_be_refused = true;
  signature.results = {{signature.operands[1].dims}};
  return signature;
}

Signature scatter(const Call& call) {
  Signature signature = alike_except(call, {required(call.integer("dim"))}, {call.shape(0)});
  signature.operands.at(1).may_be_refused = true;
  return signature;
}

Signature scatter_add(const Call& call) {
  Signature signature = scatter(call);
  mark_as_sum(signature, call);
  return signature;
}

}  // namespace

void add_indexing_rules(RuleTable& rules) {
  rules.begin_family("Indexing, gather and scatter");
  const char* const not_indexed = "all that is not indexed";
  const auto writes_along_dim = [&](bool adds) {
    return Rule{[=](const Call& call) { return writing_along_dim(call, adds); }, not_indexed};
  };
  rules.add({"embedding."}, {embedding, "any: rows, columns and indices"});
  rules.add({"index_select."},
            {[](const Call& call) { return reading(lookup_along_dim(call)); }, not_indexed});
  rules.add({"index.Tensor", "_unsafe_index.Tensor"},
            {[](const Call& call) { return reading(lookup_by_tensors(call)); }, not_indexed});
  rules.add({"index_add."}, writes_along_dim(true));
  rules.add({"index_copy.", "index_reduce.", "index_fill.int_Scalar", "index_fill.int_Tensor"},
            writes_along_dim(false));
  rules.add({"index_put.", "_index_put_impl.", "_unsafe_index_put."},
            {put, "all that is not indexed; any, for a mask and one value"});
  rules.add({"gather."}, {gather, not_indexed});
  rules.add({"scatter", "scatter_reduce"}, {scatter, not_indexed});
  rules.add({"scatter_add"}, {scatter_add, not_indexed});
}

}  // namespace shardwright
