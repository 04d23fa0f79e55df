#include "shardwright/core/rules/pieces.h"

#include <algorithm>

#include "shardwright/core/layout/segments.h"

namespace shardwright {
namespace {

struct SplitPieces {
  DimLayout large;
  std::vector<DimLayout> pieces;
};

// An operand that a concatenation skips has fewer dimensions.
bool has_dim(const Layout& layout, int dim) { return dim < std::ssize(layout.dims()); }

LayoutRef with_dim(const LayoutRef& layout, int dim, DimLayout split) {
  if (!has_dim(*layout, dim) || extent_of(split) == 0) return layout;
  std::vector<DimLayout> dims = layout->dims();
  dims[dim] = std::move(split);
  return Layout::make(std::move(dims), layout->pending());
}

std::optional<SplitPieces> joined_from(const std::vector<LayoutRef>& layouts,
                                       const Signature::Pieces& cut) {
  std::vector<DimLayout> pieces;
  pieces.reserve(layouts.size());
  for (size_t index = 0; index < layouts.size(); ++index) {
    pieces.push_back(cut.ranges[index].size() == 0 ? DimLayout{whole_factor(0)}
                                                   : layouts[index]->dims()[cut.dim]);
  }
  std::optional<DimLayout> large = concatenated(pieces);
  if (!large) return std::nullopt;
  return SplitPieces{std::move(*large), std::move(pieces)};
}

std::optional<SplitPieces> cut_from(const Layout& layout, const Signature::Pieces& cut) {
  SplitPieces split{layout.dims()[cut.dim], {}};
  for (const Range& range : cut.ranges) {
    std::optional<DimLayout> piece = segments_in(split.large, range);
    if (!piece) return std::nullopt;
    split.pieces.push_back(std::move(*piece));
  }
  return split;
}

}  // namespace

std::optional<Strategy> keep_pieces_split(const StrategyRequest& request) {
  const auto is_ragged = [](const LayoutRef& layout) { return layout->ragged().has_value(); };
  if (!request.signature.pieces || std::ranges::any_of(request.layouts, is_ragged))
    return std::nullopt;
  const Signature::Pieces& cut = *request.signature.pieces;
  const std::optional<SplitPieces> split =
      cut.are_joined ? joined_from(request.layouts, cut) : cut_from(*request.layouts[0], cut);
  if (!split) return std::nullopt;

  // The other dimensions, and what is pending, are decided as if this one were whole.
  const std::span<const DimLayout> large(&split->large, 1);
  const std::span<const DimLayout> operands = cut.are_joined ? std::span(split->pieces) : large;
  const std::span<const DimLayout> results = cut.are_joined ? large : std::span(split->pieces);
  std::vector<LayoutRef> layouts = request.layouts;
  for (size_t index = 0; index < layouts.size(); ++index)
    layouts[index] = with_dim(layouts[index], cut.dim, {whole_factor(extent_of(operands[index]))});
  Strategy strategy = choose_strategy({request.call, request.signature, layouts, request.mesh,
                                       request.accumulates, request.network});
  const auto is_taken = [&](const LayoutRef& layout) {
    return overlap(layout->used_parts(), parts_of(split->large));
  };
  if (std::ranges::any_of(strategy.operands, is_taken)) return std::nullopt;
  for (size_t index = 0; index < operands.size(); ++index)
    strategy.operands[index] = with_dim(strategy.operands[index], cut.dim, operands[index]);
  for (size_t index = 0; index < results.size(); ++index)
    strategy.results[index] = with_dim(strategy.results[index], cut.dim, results[index]);
  strategy.factors.push_back(split->large);
  strategy.keeps_pieces_split = true;
  return strategy;
}

}  // namespace shardwright
