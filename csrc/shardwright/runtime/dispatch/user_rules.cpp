#include "shardwright/runtime/dispatch/user_rules.h"

#include "shardwright/core/error.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/kernels/kernels.h"

namespace shardwright {
namespace {

struct UserRules {
  std::mutex mutex;
  std::map<std::string, const Rule*> by_name;
};

UserRules& user_rules() {
  static auto* const rules = new UserRules();
  return *rules;
}

std::atomic<uint64_t> rule_generation = 0;

void check_can_take_rule(const c10::OperatorHandle& handle) {
  const OperatorInfo info(handle);
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  if (info.kind != OperatorInfo::Kind::kGeneral || is_region_operator(info.name)) {
    fail(info.name,
         " is a view, a list operator or one that Shardwright runs itself, and cannot take a rule");
  }
  if (info.is_random)
    fail(info.name, " draws random numbers, which would depend on the layout under a rule");
  if (!std::ranges::all_of(handle.schema().returns(), is_tensor)) {
    fail(info.name, " returns something other than single tensors, and cannot take a rule");
  }
  if (handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
    fail(info.name,
         " is made of other operators, and their rules apply; give those a rule instead");
  }
}

}  // namespace

c10::OperatorHandle operator_named(const std::string& name) {
  const size_t dot = name.find('.');
  const auto handle = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)});
  if (!handle) fail("there is no operator named '", name, "'; write it as in 'aten::add.Tensor'");
  return *handle;
}

void check_terms(const Notation& notation, const c10::FunctionSchema& schema) {
  const auto operand_count =
      static_cast<size_t>(std::ranges::count_if(schema.arguments(), takes_tensors));
  // After the arrow there is always one term, if only an empty one.
  const size_t result_count = std::max<size_t>(schema.returns().size(), 1);
  if (notation.operand_term_count() != operand_count ||
      notation.result_term_count() != result_count) {
    fail("the rule has ", notation.operand_term_count(), " terms before its arrow and ",
         notation.result_term_count(), " after it, but needs ", operand_count, " and ",
         schema.returns().size(), " for ", schema);
  }
}

void register_rule(const std::string& name, const std::string& notation, ReduceOp reduce) {
  check_terms(Notation(notation), operator_named(name).schema());
  register_rule(name, notation_rule(notation, reduce));
}

void register_rule(const std::string& name, Rule rule) {
  const c10::OperatorHandle handle = operator_named(name);
  check_can_take_rule(handle);
  catch_operator(handle);
  if (handle.schema().returns().empty()) {
    rule.describe = [with_result = rule.describe](const Call& call) {
      Signature signature = with_result(call);
      signature.results.clear();
      return signature;
    };
  }
  const std::scoped_lock lock(user_rules().mutex);
  user_rules().by_name[c10::toString(handle.operator_name())] = new Rule(std::move(rule));
  ++rule_generation;
}

const Rule* find_user_rule(const std::string& name) {
  const std::scoped_lock lock(user_rules().mutex);
  const auto found = user_rules().by_name.find(name);
  return found != user_rules().by_name.end() ? found->second : nullptr;
}

uint64_t user_rule_generation() { return rule_generation.load(std::memory_order_relaxed); }

}  // namespace shardwright
