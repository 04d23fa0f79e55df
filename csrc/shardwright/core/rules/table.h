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
  // What may be split, for the manual.
  std::string summary;
  // Whether the signature depends on scalar arguments. They are otherwise left out of cache keys,
  // so that a changing learning rate does not miss.
  bool reads_scalars = false;

  // The same rule, for an operator that raises on some values of its operands.
  Rule may_refuse_values() const;
};

// The rule that a `Notation` states. No rank is given an empty shard, which many kernels refuse.
// `reduce` is what a result that lacks a split dimension is pending in.
Rule notation_rule(const std::string& text, ReduceOp reduce = ReduceOp::kSum);

// Nothing, if the rule does not cover this call.
std::optional<Signature> signature_of(const Rule& rule, const Call& call);

// How each operator may be split. Dispatch and planning both read this one table.
class RuleTable {
 public:
  struct Entry {
    std::string family;
    std::vector<std::string> names;
    Rule rule;
  };

  // Names the entries that follow.
  void begin_family(std::string family) { family_ = std::move(family); }
  // A name without an overload, such as "sum", covers all overloads and the in-place form.
  void add(std::vector<std::string> names, Rule rule);
  // A notation that PyTorch's own shape inference has to confirm for each call.
  void add(std::vector<std::string> names, const char* notation) {
    add(std::move(names), confirmed(notation));
  }
  static Rule confirmed(const std::string& notation);

  // `name` is an ATen operator's, without the namespace.
  const Rule* find(std::string name, const std::string& overload) const;
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::string family_;
  std::vector<Entry> entries_;
  std::map<std::string, size_t> entry_by_name_;
};

const RuleTable& rule_table();

// The rule of an element-wise operator that is linear in no operand.
const Rule& pointwise_rule();

// That of a layer of routed experts, which is one operator to the planner, but not one of
// PyTorch's.
const Rule& experts_rule();

// Shared by the families below.
Signature pointwise(const Call& call);
// Every operand and result has the dimensions of the first operand, and may be split as it is.
// Along `whole_dims`, and wherever extents differ, each is whole and has its own extent.
Signature alike_except(const Call& call, const Shape& whole_dims,
                       const std::vector<Shape>& results);

void add_pointwise_rules(RuleTable& rules);
void add_reduction_rules(RuleTable& rules);
void add_scan_rules(RuleTable& rules);
void add_reshape_rules(RuleTable& rules);
void add_slicing_rules(RuleTable& rules);
void add_indexing_rules(RuleTable& rules);
void add_product_rules(RuleTable& rules);
void add_linear_algebra_rules(RuleTable& rules);
void add_spatial_rules(RuleTable& rules);
void add_layer_rules(RuleTable& rules);

}  // namespace shardwright
