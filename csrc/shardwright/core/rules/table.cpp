#include "shardwright/core/rules/table.h"

namespace shardwright {

std::optional<Signature> signature_of(const Rule& rule, const Call& call) {
  try {
    Signature signature = rule.describe(call);
    covered_if(signature.operands.size() == call.operands.size());
    for (int operand = 0; operand < call.operand_count(); ++operand) {
      covered_if(signature.shape_of(signature.operands[operand].dims) == call.shape(operand));
    }
    return signature;
  } catch (const NotCovered&) {
    return std::nullopt;
  }
}

void RuleTable::add(std::initializer_list<const char*> names, const Rule& rule) {
  for (const char* name : names) {
    if (!rules_.emplace(name, rule).second) {
      throw std::logic_error(std::string("two rules for ") + name);
    }
  }
}

const Rule* RuleTable::find(std::string name, const std::string& overload) const {
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  auto found = rules_.find(name + "." + overload);
  if (found == rules_.end()) found = rules_.find(name);
  return found == rules_.end() ? nullptr : &found->second;
}

const RuleTable& rule_table() {
  static const RuleTable table = [] {
    RuleTable rules;
    add_pointwise_rules(rules);
    add_reduction_rules(rules);
    add_reshape_rules(rules);
    add_slicing_rules(rules);
    add_indexing_rules(rules);
    add_product_rules(rules);
    add_layer_rules(rules);
    return rules;
  }();
  return table;
}

}  // namespace shardwright
