#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>

#include "shardwright/core/rules/signature.h"

namespace shardwright {

struct Rule {
  std::function<Signature(const Call&)> describe;
  // Whether the signature depends on scalar arguments. They are otherwise left out of cache keys,
  // so that a changing learning rate does not miss.
  bool reads_scalars = false;
};

// Nothing, if the rule does not cover this call.
std::optional<Signature> signature_of(const Rule& rule, const Call& call);

// How each operator may be split. Dispatch and planning both read this one table.
class RuleTable {
 public:
  // A name without an overload, such as "sum", covers all overloads and the in-place form.
  void add(std::initializer_list<const char*> names, const Rule& rule);
  void add(std::initializer_list<const char*> names, std::function<Signature(const Call&)> rule) {
    add(names, Rule{std::move(rule)});
  }

  // `name` is an ATen operator's, without the namespace.
  const Rule* find(std::string name, const std::string& overload) const;

 private:
  std::map<std::string, Rule> rules_;
};

const RuleTable& rule_table();

// The rule of an element-wise operator that is linear in no operand.
const Rule& pointwise_rule();

// Shared by the families below.
Signature pointwise(const Call& call);

void add_pointwise_rules(RuleTable& rules);
void add_reduction_rules(RuleTable& rules);
void add_reshape_rules(RuleTable& rules);
void add_slicing_rules(RuleTable& rules);
void add_indexing_rules(RuleTable& rules);
void add_product_rules(RuleTable& rules);
void add_layer_rules(RuleTable& rules);

}  // namespace shardwright
