// Operators that look elements up by index. Indices stay whole unless the kernel checks them on
// every rank, because an index out of range must not stop one rank alone.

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

Signature index_select(const Call& call) {
  covered_if(call.operand_count() == 2 && call.dim_count(1) == 1);
  Signature signature;
  FactorDims dims = signature.add_dims(call.shape(0));
  const int dim = wrap_dim(required(call.integer("dim")), call.dim_count(0));
  const FactorDims index = signature.add_dims(call.shape(1), Splitting::kNever);
  signature.keep_whole(dims[dim]);
  signature.operands = {{dims, Linearity::kMoved}, {index}};
  dims[dim] = index[0];
  signature.results = {{dims}};
  return signature;
}

Signature advanced_index(const Call& call) {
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
  Signature signature = pointwise(indices_alone);
  for (Signature::FactorInfo& factor : signature.factors) factor.splitting = Splitting::kNever;
  const FactorDims dims = signature.add_dims(call.shape(0));
  signature.operands.insert(signature.operands.begin(), {dims, Linearity::kMoved});
  FactorDims result;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (std::ranges::binary_search(indexed_dims, dim)) {
      signature.keep_whole(dims[dim]);
    } else {
      result.push_back(dims[dim]);
    }
  }
  const bool adjacent = indexed_dims.back() - indexed_dims.front() + 1 == indexed_dims.size();
  const FactorDims& looked_up = signature.results[0].dims;
  result.insert(result.begin() + static_cast<ptrdiff_t>(adjacent ? indexed_dims.front() : 0),
                looked_up.begin(), looked_up.end());
  signature.results = {{result}};
  return signature;
}

}  // namespace

void add_indexing_rules(RuleTable& rules) {
  rules.add({"embedding."}, embedding);
  rules.add({"index_select."}, index_select);
  rules.add({"index.Tensor"}, advanced_index);
}

}  // namespace shardwright
