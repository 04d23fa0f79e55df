#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "shardwright/core/rules/notation.h"
#include "shardwright/core/rules/table.h"

namespace shardwright {

// Says how an operator may be split, in place of any rule that it had. The operator itself then
// runs on shards. Every rank must register the same rules.
//
//   register_rule("mylib::scale_rows", "rC,r->rC");
//
// `name` is "namespace::name" or "namespace::name.overload". `reduce` is what a result that lacks a
// split dimension is pending in.
void register_rule(const std::string& name, const std::string& notation,
                   ReduceOp reduce = ReduceOp::kSum);
// For a rule that depends on the call.
void register_rule(const std::string& name, Rule rule);

// Fails if there is no such operator.
c10::OperatorHandle operator_named(const std::string& name);
// Fails unless the notation has a term for each tensor argument and each result.
void check_terms(const Notation& notation, const c10::FunctionSchema& schema);

// Null if users have registered none. Rules are never freed.
const Rule* find_user_rule(const std::string& name);
// Changes whenever a rule is registered.
uint64_t user_rule_generation();

}  // namespace shardwright
