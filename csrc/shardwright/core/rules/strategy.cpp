#include "shardwright/core/rules/strategy.h"

#include <algorithm>

#include "shardwright/core/reshard/plan.h"
#include "shardwright/core/rules/pieces.h"
#include "shardwright/core/rules/ragged.h"

namespace shardwright {
namespace {

// The split of each factor, as it is being decided.
struct Assignment {
  std::vector<DimLayout> factors;
  Parts used;
};

bool allows(Splitting splitting, const DimLayout& split) {
  return splitting == Splitting::kAny ||
         (splitting == Splitting::kContiguous && split.size() == 1) ||
         (splitting == Splitting::kNonEmpty && !has_empty_piece(split));
}

// Takes over the splits of one operand wherever they are allowed and still free.
void adopt_splits(Assignment& assignment, const StrategyRequest& request, int operand) {
  const LayoutRef& given = request.layouts[operand];
  const LayoutRef rows = given->ragged() ? with_whole_rows(*given) : nullptr;
  const Layout& layout = rows ? *rows : *given;
  const FactorDims& dims = request.signature.operands[operand].dims;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (!is_split(layout.dims()[dim])) continue;
    auto pieces = unflatten(layout.dims()[dim], request.signature.extents_of(dims[dim]));
    for (size_t index = 0; pieces && index < pieces->size(); ++index) {
      const int factor = dims[dim][index];
      DimLayout& piece = (*pieces)[index];
      // Tokens over (cp, tp) stay split over cp where a weight has taken tp.
      if (overlap(assignment.used, parts_of(piece))) piece = split_before(piece, assignment.used);
      const Parts parts = parts_of(piece);
      if (parts.empty() || is_split(assignment.factors[factor]) ||
          !allows(request.signature.factors[factor].splitting, piece)) {
        continue;
      }
      assignment.factors[factor] = std::move(piece);
      assignment.used.insert(assignment.used.end(), parts.begin(), parts.end());
    }
  }
}

std::optional<int> written_operand(const Call& call) {
  const auto found = std::ranges::find_if(call.operands, &OperandType::written);
  if (found == call.operands.end()) return std::nullopt;
  return static_cast<int>(found - call.operands.begin());
}

Assignment assign_splits(const StrategyRequest& request, int leader) {
  Assignment assignment;
  assignment.factors.reserve(request.signature.factors.size());
  for (const auto& factor : request.signature.factors) {
    assignment.factors.push_back({whole_factor(factor.extent)});
  }
  adopt_splits(assignment, request, leader);
  // The target of a write is split no further than it already is.
  if (request.call.operands[leader].written) return assignment;
  for (int operand = 0; operand < request.call.operand_count(); ++operand) {
    if (operand != leader) adopt_splits(assignment, request, operand);
  }
  return assignment;
}

bool commutes_with_sums(ReduceOp reduce) {
  return reduce == ReduceOp::kSum || reduce == ReduceOp::kAverage;
}

// What passes from operands to results: one reduction, or none if `pending.parts` is empty.
struct Passage {
  Pending pending;
  std::vector<Parts> parts_by_operand;
};

// Shares may be far larger than their sum, so they must not wrap around, overflow or be rounded to
// a narrower type. Gradients may be rounded: they are added up before they are reduced.
bool shares_survive(const StrategyRequest& request, int operand) {
  const Call& call = request.call;
  const OperandType& type = call.operands[operand];
  const Linearity linearity = request.signature.operands[operand].linearity;
  if (type.kind <= NumberKind::kInteger) {
    const auto has_own_type = [&](const OperandType& other, const Signature::Operand& role) {
      return role.linearity == Linearity::kNone ||
             (other.kind == type.kind && other.element_size == type.element_size);
    };
    return linearity != Linearity::kScaled &&
           std::ranges::equal(call.operands, request.signature.operands, has_own_type);
  }
  const bool narrows = call.requested_size != 0 && call.requested_size < type.element_size;
  return request.accumulates ||
         (!narrows && (linearity != Linearity::kScaled || type.element_size >= 4));
}

// A pending reduction passes only where that is free; no split gives way to it.
std::optional<Pending> passable(const StrategyRequest& request, int operand, const Parts& used) {
  const std::vector<Pending>& pending = request.layouts[operand]->pending();
  const Linearity linearity = request.signature.operands[operand].linearity;
  if (pending.size() != 1 || linearity == Linearity::kNone || linearity == Linearity::kBias ||
      (linearity != Linearity::kMoved && !commutes_with_sums(pending[0].reduce)) ||
      (request.signature.operands[operand].is_reduced_first && !request.accumulates) ||
      !shares_survive(request, operand)) {
    return std::nullopt;
  }
  const std::optional<Parts> free = without(pending[0].parts, used);
  if (!free || free->empty()) return std::nullopt;
  return Pending{pending[0].reduce, *free};
}

bool is_joint(Linearity linearity) {
  return linearity == Linearity::kAdded || linearity == Linearity::kMoved;
}

// The terms of a sum, or the pieces of a concatenation, are all pending in the same way or not at
// all.
Pending joint_pending(const StrategyRequest& request, const Parts& used) {
  if (const auto written = written_operand(request.call)) {
    return passable(request, *written, used).value_or(Pending{});
  }
  Pending joint;
  for (int operand = 0; operand < request.call.operand_count(); ++operand) {
    const Linearity linearity = request.signature.operands[operand].linearity;
    if (!is_joint(linearity)) continue;
    const std::optional<Pending> own = passable(request, operand, used);
    if (!own) {
      if (linearity == Linearity::kAdded && !request.accumulates) return {};
      continue;
    }
    const std::optional<Parts> both = united(joint.parts, own->parts);
    if (!both || (!joint.parts.empty() && joint.reduce != own->reduce)) return {};
    joint = {own->reduce, *both};
  }
  return joint;
}

Passage pass_pending(const StrategyRequest& request, const Parts& used) {
  const auto& operands = request.signature.operands;
  Passage passage{{}, std::vector<Parts>(operands.size())};
  if (std::ranges::any_of(operands, is_joint, &Signature::Operand::linearity)) {
    passage.pending = joint_pending(request, used);
    for (size_t operand = 0; operand < operands.size(); ++operand) {
      if (is_joint(operands[operand].linearity)) {
        passage.parts_by_operand[operand] = passage.pending.parts;
      }
    }
    return passage;
  }
  // In a product, one operand may be pending.
  const std::optional<int> written = written_operand(request.call);
  for (int operand = 0; operand < request.call.operand_count(); ++operand) {
    if (written && operand != *written) continue;
    if (const auto own = passable(request, operand, used)) {
      passage.pending = *own;
      passage.parts_by_operand[operand] = own->parts;
      break;
    }
  }
  return passage;
}

LayoutRef compose(const FactorDims& dims, const std::vector<DimLayout>& factors,
                  const std::vector<Pending>& pending) {
  std::vector<DimLayout> layouts(dims.size());
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    for (const int factor : dims[dim]) {
      layouts[dim].insert(layouts[dim].end(), factors[factor].begin(), factors[factor].end());
    }
  }
  return Layout::make(std::move(layouts), pending);
}

Parts parts_reduced_away(const Signature& signature, const Signature::Result& result,
                         const std::vector<DimLayout>& factors) {
  Parts parts;
  for (int factor = 0; factor < std::ssize(factors); ++factor) {
    const auto has_factor = [&](const FactorList& dim) { return std::ranges::count(dim, factor); };
    if (!is_split(factors[factor]) || factor == signature.finished_factor ||
        has_factor(result.unaffected_by) != 0 || std::ranges::any_of(result.dims, has_factor)) {
      continue;
    }
    for (const AxisPart& part : parts_of(factors[factor])) parts.push_back(part);
  }
  return parts;
}

Strategy strategy_led_by(const StrategyRequest& request, int leader) {
  const Signature& signature = request.signature;
  Assignment assignment = assign_splits(request, leader);
  const Passage passage = pass_pending(request, assignment.used);
  Strategy strategy{std::move(assignment.factors), {}, {}, 0};
  for (const Signature::Result& result : signature.results) {
    const Parts reduced = parts_reduced_away(signature, result, strategy.factors);
    strategy.results.push_back(
        compose(result.dims, strategy.factors, {passage.pending, {result.reduce, reduced}}));
  }
  for (size_t index = 0; index < signature.operands.size(); ++index) {
    const Signature::Operand& operand = signature.operands[index];
    const LayoutRef layout = compose(
        operand.dims, strategy.factors,
        operand.linearity == Linearity::kBias
            ? strategy.results[0]->pending()
            : std::vector<Pending>{{passage.pending.reduce, passage.parts_by_operand[index]}});
    strategy.operands.push_back(layout);
    if (!operand.is_read) continue;
    strategy.seconds += estimate_seconds(
        plan_reshard(request.layouts[index], layout, request.mesh, request.network),
        request.call.operands[index].element_size);
  }
  return strategy;
}

double seconds_with_reductions(const Strategy& strategy, const StrategyRequest& request) {
  double seconds = strategy.seconds;
  for (const LayoutRef& result : strategy.results) {
    seconds += estimate_seconds(
        plan_reshard(result, result->with_pending({}), request.mesh, request.network),
        request.call.operands[0].element_size);
  }
  return seconds;
}

}  // namespace

Strategy choose_strategy(const StrategyRequest& request) {
  if (auto ragged = keep_ragged(request)) return std::move(*ragged);
  if (auto pieces = keep_pieces_split(request)) return std::move(*pieces);
  if (const auto written = written_operand(request.call)) return strategy_led_by(request, *written);
  if (request.signature.leader >= 0) return strategy_led_by(request, request.signature.leader);
  Strategy best = strategy_led_by(request, 0);
  for (int leader = 1; leader < request.call.operand_count() && best.seconds > 0; ++leader) {
    if (!request.layouts[leader]->is_split()) continue;
    Strategy other = strategy_led_by(request, leader);
    if (other.seconds == 0 ||
        seconds_with_reductions(other, request) < seconds_with_reductions(best, request)) {
      best = std::move(other);
    }
  }
  return best;
}

}  // namespace shardwright
