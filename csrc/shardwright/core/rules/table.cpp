#include "shardwright/core/rules/table.h"

#include "shardwright/core/error.h"
#include "shardwright/core/rules/notation.h"

namespace shardwright {

Rule Rule::may_refuse_values() const {
  const auto checked = [unchecked = describe](const Call& call) {
    Signature signature = unchecked(call);
    for (Signature::Operand& operand : signature.operands) operand.may_be_refused = true;
    return signature;
  };
  return {checked, summary, reads_scalars};
}

Rule notation_rule(const std::string& text, ReduceOp reduce) {
  const Notation notation(text);
  if (reduce == ReduceOp::kAverage)
    fail("a rule cannot leave a pending avg, because shards may differ in size; leave a sum");
  const auto describe = [notation, reduce](const Call& call) {
    Signature signature =
        notation.apply(call, Splitting::kNonEmpty,
                       notation.needs_inference() ? call.infer_results() : std::nullopt);
    for (Signature::Result& result : signature.results) result.reduce = reduce;
    return signature;
  };
  return {describe, "`" + text + "`", notation.needs_inference()};
}

Rule RuleTable::confirmed(const std::string& notation) {
  const auto describe = [parsed = Notation(notation)](const Call& call) {
    return parsed.apply(call, Splitting::kNonEmpty, call.infer_results());
  };
  return {describe, "`" + notation + "`", true};
}

std::optional<Signature> signature_of(const Rule& rule, const Call& call) {
  try {
    Signature signature = rule.describe(call);
    covered_if(signature.operands.size() == call.operands.size());
    for (int operand = 0; operand < call.operand_count(); ++operand) {
      covered_if(signature.shape_of(signature.operands[operand].dims) == call.shape(operand));
    }
    // Some in-place operators broadcast their target by resizing it.
    covered_if(!call.operands[0].written || signature.results.empty() ||
               signature.shape_of(signature.results[0].dims) == call.shape(0));
    return signature;
  } catch (const NotCovered&) {
    return std::nullopt;
  }
}

void RuleTable::add(std::vector<std::string> names, Rule rule) {
  for (const std::string& name : names) {
    if (!entry_by_name_.emplace(name, entries_.size()).second)
      throw std::logic_error("two rules for " + name);
  }
  entries_.push_back({family_, std::move(names), std::move(rule)});
}

const Rule* RuleTable::find(std::string name, const std::string& overload) const {
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  auto found = entry_by_name_.find(name + "." + overload);
  if (found == entry_by_name_.end()) found = entry_by_name_.find(name);
  return found == entry_by_name_.end() ? nullptr : &entries_[found->second].rule;
}

const RuleTable& rule_table() {
  static const RuleTable table = [] {
    RuleTable rules;
    add_pointwise_rules(rules);
    add_reduction_rules(rules);
    add_scan_rules(rules);
    add_reshape_rules(rules);
    add_slicing_rules(rules);
    add_indexing_rules(rules);
    add_product_rules(rules);
    add_linear_algebra_rules(rules);
    add_spatial_rules(rules);
    add_layer_rules(rules);
    return rules;
  }();
  return table;
}

}  // namespace shardwright
