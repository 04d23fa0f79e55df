#include <gtest/gtest.h>

#include "shardwright/core/layout/placement.h"
#include "shardwright/core/rules/strategy.h"
#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

Call call_with(const std::vector<Shape>& shapes, std::vector<Argument> arguments = {}) {
  Call call{std::move(arguments), {}};
  for (const Shape& shape : shapes) call.operands.push_back({shape});
  return call;
}

std::optional<Signature> describe(const char* name, const char* overload, const Call& call) {
  return signature_of(*rule_table().find(name, overload), call);
}

std::string notation(const char* name, const char* overload, const Call& call) {
  const std::optional<Signature> signature = describe(name, overload, call);
  return signature ? to_string(*signature) : "not covered";
}

// The operands' placements on two ranks, then the result's.
Placements choose(const char* name, const char* overload, const Call& call, const Placements& given,
                  bool accumulates = false) {
  const Mesh mesh = Mesh::of_shape({2});
  std::vector<LayoutRef> layouts;
  layouts.reserve(given.size());
  for (int operand = 0; operand < call.operand_count(); ++operand) {
    layouts.push_back(layout_from({given[operand]}, mesh, call.shape(operand)));
  }
  const Signature signature = required(describe(name, overload, call));
  Strategy strategy = choose_strategy({call, signature, layouts, mesh, accumulates});
  strategy.operands.push_back(strategy.results[0]);
  Placements chosen;
  for (const LayoutRef& layout : strategy.operands)
    chosen.push_back(required(placements_of(*layout, mesh))[0]);
  return chosen;
}

TEST(Rules, Signatures) {
  EXPECT_EQ(notation("addmm", "", call_with({{5}, {2, 3}, {3, 5}})), "c,ab,bc->ac");
  EXPECT_EQ(notation("add_", "Tensor", call_with({{2, 3}, {2, 1}})), "ab,a1->ab");
  EXPECT_EQ(notation("view", "", call_with({{6, 4}}, {{"size", Shape{2, -1}}})), "(ab)c->a(bc)");
  EXPECT_EQ(notation("view", "", call_with({{5, 3}}, {{"size", Shape{3, 5}}})), "AD->BC");
  EXPECT_EQ(notation("sum", "dim_IntList", call_with({{2, 3}}, {{"dim", Shape{-2}}})), "ab->b");
  EXPECT_EQ(notation("split", "Tensor", call_with({{12}}, {{"split_size", 4}, {"dim", 0}})),
            "(Bc)->c,c,c");
}

TEST(Rules, Notation) {
  const auto applied = [](const char* text, const std::vector<Shape>& shapes,
                          const Shape& result = {}) {
    Call call = call_with(shapes);
    call.inference = [&] { return InferredResults{{ResultType{result, {}}}}; };
    const std::optional<Signature> signature = signature_of(notation_rule(text), call);
    return signature ? to_string(*signature) : "not covered";
  };
  EXPECT_EQ(applied("...mK,...K->...m", {{4, 2, 3, 5}, {1, 5}}), "abcD,1D->abc");
  EXPECT_EQ(applied("n*->n?", {{4, 2, 3}}, {4, 7}), "aBC->aD");
  EXPECT_EQ(applied("n*->n?", {{4, 2, 3}}, {5, 7}), "not covered");
  EXPECT_EQ(applied("ab,b->a", {{4, 2}, {3}}), "not covered");
  for (const char* text : {"ab", "a->b", "aa->a", "*a*->a", "a+b->a", "..a->a"}) {
    EXPECT_THROW(notation_rule(text), std::invalid_argument) << text;
  }
}

TEST(Rules, QueryHeadsAreGroupedByKvHead) {
  const Call call =
      call_with({{6, 4, 8}, {2, 4, 8}, {2, 4, 8}}, {{"enable_gqa", 1}, {"is_causal", 1}});
  EXPECT_EQ(notation("scaled_dot_product_attention", "", call), "(bc)DF,bEF,bEG->(bc)DG");
}

TEST(Rules, MalformedCallsAreLeftToPyTorch) {
  EXPECT_EQ(notation("mm", "", call_with({{2, 3}, {4, 5}})), "not covered");
  EXPECT_EQ(notation("view", "", call_with({{6}}, {{"size", Shape{4, -1}}})), "not covered");
  EXPECT_EQ(notation("sum", "dim_IntList", call_with({{6}}, {{"dim", Shape{3}}})), "not covered");
}

TEST(Strategy, ABiasIsAddedOnce) {
  EXPECT_EQ(
      choose("addmm", "", call_with({{5}, {2, 4}, {4, 5}}), {Replicate{}, Replicate{}, Shard{0}}),
      (Placements{Partial{}, Shard{1}, Shard{0}, Partial{}}));
}

TEST(Strategy, TheSmallerOperandMoves) {
  EXPECT_EQ(choose("mm", "", call_with({{2, 64}, {64, 4096}}), {Shard{0}, Shard{1}}),
            (Placements{Replicate{}, Shard{1}, Shard{1}}));
}

TEST(Strategy, PendingSumsPassOnlyWhereTheOperatorIsLinear) {
  const Call call = call_with({{4}, {4}}, {{"other", OperandList{{1}}}});
  EXPECT_EQ(choose("mul", "Tensor", call, {Partial{}, Partial{}}),
            (Placements{Partial{}, Replicate{}, Partial{}}));
  EXPECT_EQ(choose("div", "Tensor", call, {Replicate{}, Partial{}}), Placements(3));
  EXPECT_EQ(choose("add", "Tensor", call, {Partial{ReduceOp::kMax}, Partial{ReduceOp::kMax}}),
            Placements(3));
  EXPECT_EQ(choose("add", "Tensor", call, {Replicate{}, Partial{}}), Placements(3));
  EXPECT_EQ(choose("add", "Tensor", call, {Replicate{}, Partial{}}, true),
            Placements(3, Partial{}));
}

}  // namespace
}  // namespace shardwright
