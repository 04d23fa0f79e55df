// The rule table: users' additions to it, and its listing for the manual.

#include <torch/csrc/utils/pybind.h>

#include <set>

#include "shardwright/bindings/bindings.h"
#include "shardwright/runtime/dispatch/operator_info.h"
#include "shardwright/runtime/dispatch/user_rules.h"

namespace shardwright::bindings {
namespace {

// A tensor is given as its shape.
py::object argument_object(const Argument& argument, const c10::Argument& declared,
                           const Call& call) {
  const auto shape_of = [&](int operand) -> py::object {
    return operand < 0 ? py::object(py::none()) : py::tuple(py::cast(call.shape(operand)));
  };
  return std::visit(
      [&]<typename Value>(const Value& value) -> py::object {
        if constexpr (std::is_same_v<Value, OperandList>) {
          if (declared.type()->kind() != c10::TypeKind::ListType)
            return shape_of(value.positions.empty() ? -1 : value.positions[0]);
          py::list shapes;
          for (const int operand : value.positions) shapes.append(shape_of(operand));
          return shapes;
        } else if constexpr (std::is_same_v<Value, NumberKind> ||
                             std::is_same_v<Value, std::monostate>) {
          return py::none();
        } else {
          return py::cast(value);
        }
      },
      argument.value);
}

void register_function(const std::string& name, const py::function& function,
                       const std::string& reduce) {
  // Rules are never freed, so neither is the function.
  const auto describe = [choose = function.inc_ref(), schema = operator_named(name).schema(),
                         pending = reduce_op_named(reduce)](const Call& call) {
    std::string text;
    {
      const py::gil_scoped_acquire lock;
      py::list positional;
      const py::dict keywords;
      for (size_t index = 0; index < call.arguments.size(); ++index) {
        const c10::Argument& declared = schema.arguments()[index];
        const py::object value = argument_object(call.arguments[index], declared, call);
        if (declared.kwarg_only()) {
          keywords[declared.name().c_str()] = value;
        } else {
          positional.append(value);
        }
      }
      const py::object chosen = choose(*positional, **keywords);
      covered_if(!chosen.is_none());
      TORCH_CHECK_TYPE(py::isinstance<py::str>(chosen), "the rule of ", schema.name(),
                       " must return a string or None");
      text = chosen.cast<std::string>();
    }
    check_terms(Notation(text), schema);
    return notation_rule(text, pending).describe(call);
  };
  register_rule(name, {describe, "", true});
}

using TableRow = std::tuple<std::string, std::vector<std::string>, std::string>;

// (family, operators, what may be split), followed by the operators that have a rule by their kind.
std::vector<TableRow> list_rules() {
  std::vector<TableRow> rows;
  for (const RuleTable::Entry& entry : rule_table().entries())
    rows.emplace_back(entry.family, entry.names, entry.rule.summary);
  std::set<std::string> tagged;
  std::set<std::string> each;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto handle = c10::Dispatcher::singleton().findSchema(name);
    if (!handle || aten_name(*handle).empty()) continue;
    const OperatorInfo info(*handle);
    if (info.kind == OperatorInfo::Kind::kEach) each.insert(aten_name(*handle));
    if (info.rule == &pointwise_rule()) tagged.insert(aten_name(*handle));
  }
  rows.emplace_back("Pointwise", std::vector(tagged.begin(), tagged.end()),
                    pointwise_rule().summary);
  rows.emplace_back("Lists and optimizers", std::vector(each.begin(), each.end()),
                    "any, tensor by tensor");
  return rows;
}

}  // namespace

void bind_rules(py::module_& module) {
  module.def("register_notation",
             [](const std::string& name, const std::string& notation, const std::string& reduce) {
               register_rule(name, notation, reduce_op_named(reduce));
             });
  module.def("register_function", register_function);
  module.def("list_rules", list_rules);
}

}  // namespace shardwright::bindings
