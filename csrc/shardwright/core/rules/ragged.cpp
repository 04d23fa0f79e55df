#include "shardwright/core/rules/ragged.h"

#include <algorithm>

#include "shardwright/core/reshard/plan.h"

namespace shardwright {
namespace {

// The operand that is written, or else the first ragged one that is not broadcast.
std::optional<int> ragged_leader(const StrategyRequest& request) {
  std::optional<int> leader;
  for (int operand = request.call.operand_count(); operand-- > 0;) {
    const bool is_ragged = request.layouts[operand]->ragged().has_value();
    if (request.call.operands[operand].written)
      return is_ragged ? std::optional(operand) : std::nullopt;
    if (is_ragged &&
        request.signature.operands[operand].dims.size() >=
            (leader ? request.signature.operands[*leader].dims.size() : 0) &&
        std::ranges::count(request.signature.operands[operand].dims, FactorList{}) == 0) {
      leader = operand;
    }
  }
  return leader;
}

bool is_broadcast_of(const FactorDims& dims, const FactorDims& full) {
  return dims.size() <= full.size() &&
         std::equal(dims.rbegin(), dims.rend(), full.rbegin(),
                    [](const FactorList& own, const FactorList& other) {
                      return own.empty() || own == other;
                    });
}

// The operand split as the leader's block is, and whole where it is broadcast.
LayoutRef block_layout(const FactorDims& dims, const Layout& leader) {
  std::vector<DimLayout> layouts(leader.dims().end() - std::ssize(dims), leader.dims().end());
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (dims[dim].empty()) layouts[dim] = {whole_factor(1)};
  }
  return Layout::make(std::move(layouts));
}

}  // namespace

std::optional<Strategy> keep_ragged(const StrategyRequest& request) {
  const Signature& signature = request.signature;
  const std::optional<int> leader = ragged_leader(request);
  // A flat shard is row-major, and the formats from 2 on put the channels last.
  const bool reorders = request.call.integer("memory_format").value_or(0) >= 2;
  if (!leader || signature.finished_factor >= 0 || reorders) return std::nullopt;
  const LayoutRef& layout = request.layouts[*leader];
  const Signature::Operand& led = signature.operands[*leader];
  const auto is_elementwise = [&](const Signature::Result& result) {
    return result.dims == led.dims && (result.keeps_order || !led.is_read);
  };
  const auto is_total = [&](const Signature::Result& result) {
    return led.linearity != Linearity::kMoved &&
           std::ranges::all_of(result.dims, &FactorList::empty);
  };
  const auto is_free = [](const auto& factor) { return factor.splitting == Splitting::kAny; };
  const auto follows = [&](const Signature::Operand& operand) {
    return is_broadcast_of(operand.dims, led.dims);
  };
  const bool reduces = std::ranges::all_of(signature.results, is_total);
  if (!(reduces || std::ranges::all_of(signature.results, is_elementwise)) ||
      !std::ranges::all_of(signature.factors, is_free) ||
      !std::ranges::all_of(signature.operands, follows)) {
    return std::nullopt;
  }
  const bool only_moves = signature.operands.size() == 1 && led.linearity == Linearity::kMoved &&
                          request.call.requested_size == 0;
  const LayoutRef kept = only_moves ? layout : layout->with_pending({});
  Strategy strategy{layout->dims(), {}, {}, 0, kept};
  for (const Signature::Result& result : signature.results) {
    strategy.results.push_back(reduces ? Layout::replicated(signature.shape_of(result.dims))
                                             ->with_pending({{result.reduce, kept->split_parts()}})
                                       : kept);
  }
  for (size_t index = 0; index < signature.operands.size(); ++index) {
    const FactorDims& dims = signature.operands[index].dims;
    strategy.operands.push_back(dims == led.dims ? kept : block_layout(dims, *kept));
    strategy.seconds +=
        estimate_seconds(plan_reshard(request.layouts[index], strategy.operands.back(),
                                      request.mesh, request.network),
                         request.call.operands[index].element_size);
  }
  return strategy;
}

LayoutRef with_whole_rows(const Layout& ragged) {
  const Ragged range = ragged.ragged().value_or(Ragged{});
  std::vector<DimLayout> dims = ragged.dims();
  // A leading extent of one, such as a batch of one, has no rows to deal out.
  size_t dim = 0;
  while (std::cmp_less(dim + 1, range.dim_count) && ragged.shape()[dim] == 1) ++dim;
  dims[dim].back() = subdivided(dims[dim].back(), {range.part}, range.units);
  return Layout::make(std::move(dims), ragged.pending());
}

}  // namespace shardwright
