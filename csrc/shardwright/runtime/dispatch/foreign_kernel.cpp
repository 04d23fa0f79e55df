#include "shardwright/runtime/dispatch/foreign_kernel.h"

#include "shardwright/core/rules/strategy.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/dispatch/invocation.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {

Signature foreign_signature(const Shape& extents, size_t splittable_count,
                            const std::vector<FactorDims>& operands,
                            const std::vector<FactorDims>& results) {
  Signature signature;
  for (size_t factor = 0; factor < extents.size(); ++factor) {
    signature.add_factor(extents[factor],
                         factor < splittable_count ? Splitting::kAny : Splitting::kNever);
  }
  for (const FactorDims& dims : operands) signature.operands.push_back({dims});
  for (const FactorDims& dims : results) {
    Signature::Result result{dims};
    for (int factor = 0; factor < static_cast<int>(splittable_count); ++factor) {
      const auto has_factor = [&](const FactorList& dim) {
        return std::ranges::find(dim, factor) != dim.end();
      };
      if (std::ranges::none_of(dims, has_factor)) result.unaffected_by.push_back(factor);
    }
    signature.results.push_back(std::move(result));
  }
  return signature;
}

Call call_on(const std::vector<at::Tensor>& operands) {
  Call call;
  for (const at::Tensor& operand : operands) call.operands.push_back(type_of(operand));
  return call;
}

std::vector<at::Tensor> run_foreign_kernel(const std::string& name, const Signature& signature,
                                           const std::vector<at::Tensor>& operands,
                                           const DeviceMesh& mesh, const ForeignKernel& kernel) {
  const PurposeScope purpose({name});
  std::vector<LayoutRef> layouts;
  layouts.reserve(operands.size());
  for (const at::Tensor& operand : operands) layouts.push_back(layout_of(operand));
  const Strategy strategy = choose_strategy(
      {call_on(operands), signature, layouts, mesh.grid(), false, mesh.communicator()->network()});
  const LayoutRef& result = strategy.results.at(0);
  std::vector<at::Tensor> shards;
  for (size_t index = 0; index < operands.size(); ++index) {
    // Ranks that hold the same shard, and compute different parts of the result, add up gradients.
    const LayoutRef& layout = strategy.operands[index];
    const Parts sharing = required(without(result->used_parts(), layout->used_parts()));
    shards.push_back(
        to_local(operands[index], mesh, layout, layout->with_pending({{ReduceOp::kSum, sharing}})));
  }
  std::vector<Shape> shapes;
  shapes.reserve(strategy.results.size());
  for (const LayoutRef& layout : strategy.results)
    shapes.push_back(layout->local_shape(mesh.coordinate()));
  std::vector<at::Tensor> results = kernel(shards, shapes);
  for (size_t index = 0; index < results.size(); ++index)
    results[index] = from_local(results[index], mesh, strategy.results.at(index));
  return results;
}

}  // namespace shardwright
