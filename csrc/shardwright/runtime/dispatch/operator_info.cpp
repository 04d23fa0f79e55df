#include "shardwright/runtime/dispatch/operator_info.h"

#include <c10/util/flat_hash_map.h>

#include <mutex>
#include <set>

#include "shardwright/runtime/dispatch/user_rules.h"
#include "shardwright/runtime/kernels/kernels.h"

namespace shardwright {
namespace {

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_pointwise(const std::string& name) {
  for (const char* overload : {"", "Tensor", "Scalar"}) {
    const auto handle = c10::Dispatcher::singleton().findSchema({"aten::" + name, overload});
    if (handle && handle->hasTag(at::Tag::pointwise)) return true;
  }
  return false;
}

// PyTorch does not tag every in-place form.
bool is_tagged_pointwise(const c10::OperatorHandle& handle) {
  if (handle.hasTag(at::Tag::pointwise)) return true;
  c10::OperatorName functional = handle.operator_name();
  if (!functional.name.ends_with('_')) return false;
  functional.name.pop_back();
  const auto other = c10::Dispatcher::singleton().findSchema(functional);
  return other && other->hasTag(at::Tag::pointwise);
}

bool applies_to_each(std::string name) {
  for (const char* optimizer :
       {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}) {
    if (name == optimizer) return true;
  }
  constexpr std::string_view kPrefix = "_foreach_";
  if (!name.starts_with(kPrefix)) return false;
  name.erase(0, kPrefix.size());
  if (name.ends_with('_')) name.pop_back();
  return name == "copy" || name == "zero" || name == "norm" || is_pointwise(name);
}

OperatorInfo::Kind classify(const c10::OperatorHandle& handle) {
  using Kind = OperatorInfo::Kind;
  if (handle.hasTag(at::Tag::inplace_view)) return Kind::kInPlaceView;
  if (is_view_operator(handle.schema()) || aten_name(handle) == "_unsafe_view") return Kind::kView;
  if (applies_to_each(aten_name(handle)) && !handle.schema().arguments().back().is_out())
    return Kind::kEach;
  if (handle.schema().name().find("c10d") != std::string::npos) return Kind::kCollective;
  return Kind::kGeneral;
}

}  // namespace

std::string aten_name(const c10::OperatorHandle& handle) {
  constexpr std::string_view kNamespace = "aten::";
  const std::string& name = handle.operator_name().name;
  return name.starts_with(kNamespace) ? name.substr(kNamespace.size()) : "";
}

bool takes_tensors(const c10::Argument& argument) {
  return argument.type()->str().find("Tensor") != std::string::npos;
}

bool is_scalar_argument(const c10::Argument& argument) {
  c10::TypePtr type = argument.type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::NumberType || type->kind() == c10::TypeKind::FloatType;
}

bool is_view_operator(const c10::FunctionSchema& schema) {
  return !schema.arguments().empty() && !schema.returns().empty() &&
         schema.arguments()[0].alias_info() != nullptr && !is_written(schema.arguments()[0]) &&
         schema.returns()[0].alias_info() != nullptr;
}

OperatorInfo::OperatorInfo(const c10::OperatorHandle& operator_handle)
    : handle(operator_handle),
      name(c10::toString(handle.operator_name())),
      kind(classify(handle)),
      is_builtin(!aten_name(handle).empty()),
      is_random(handle.hasTag(at::Tag::nondeterministic_seeded)),
      reads_data(handle.hasTag(at::Tag::data_dependent_output) ||
                 handle.hasTag(at::Tag::dynamic_output_shape)),
      argument_count(handle.schema().arguments().size()) {
  const c10::FunctionSchema& schema = handle.schema();
  const std::string short_name = aten_name(handle);
  is_class_loss = short_name == "cross_entropy_loss" || short_name == "nll_loss_nd";
  is_product = name == "aten::mm" || name == "aten::addmm";
  static const std::set<std::string> deferring{
      "aten::add.Tensor", "aten::_to_copy",        "aten::clone",      "aten::div.Scalar",
      "aten::div.Tensor", "aten::mul.Scalar",      "aten::mul.Tensor", "aten::tanh",
      "aten::gather",     "aten::log_softmax.int", "aten::logsumexp"};
  may_defer = is_class_loss || deferring.contains(name);
  has_out_argument = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  kernel = has_out_argument ? nullptr : find_local_kernel(short_name, schema.overload_name());
  rule = rule_table().find(short_name, schema.overload_name());
  if (is_tagged_pointwise(handle) && rule == nullptr && schema.returns().size() == 1 &&
      schema.returns()[0].type()->kind() == c10::TypeKind::TensorType) {
    rule = &pointwise_rule();
  }
  // A random operator may be split only if its kernel knows where each element lies.
  if (is_random && kernel == nullptr && short_name != "scaled_dot_product_attention")
    rule = nullptr;
  takes_any_strides = is_tagged_pointwise(handle) || short_name == "mm" || short_name == "addmm" ||
                      short_name == "copy_";
  decomposition = find_decomposition(name);
  if (const Rule* own = find_user_rule(name)) {
    rule = own;
    kernel = nullptr;
    decomposition = nullptr;
  }
  for (const c10::Argument& argument : schema.arguments()) {
    argument_takes_tensors.push_back(takes_tensors(argument));
    // Batch norm's schemas do not admit that it updates its statistics.
    const bool is_statistic =
        is_builtin && argument.name().starts_with("running_") && !short_name.ends_with("backward");
    writes_argument.push_back(is_written(argument) || is_statistic);
    writes = writes || writes_argument.back();
    argument_is_in_key.push_back(rule != nullptr &&
                                 (rule->reads_scalars || !is_scalar_argument(argument)));
  }
  for (const c10::Argument& result : schema.returns()) {
    const auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
      return is_written(result) && is_written(argument) &&
             argument.alias_info()->beforeSets() == result.alias_info()->beforeSets();
    });
    returned_argument.push_back(same == schema.arguments().end()
                                    ? -1
                                    : static_cast<int>(same - schema.arguments().begin()));
  }
}

const OperatorInfo& info_of(const c10::OperatorHandle& handle) {
  struct Seen {
    const OperatorInfo* info = nullptr;
    uint64_t generation = 0;
  };
  thread_local ska::flat_hash_map<c10::OperatorHandle, Seen> seen;
  const uint64_t generation = user_rule_generation();
  const auto known = seen.find(handle);
  if (known != seen.end() && known->second.generation == generation &&
      known->second.info->is_builtin) {
    return *known->second.info;
  }

  // Other operators can be removed, and their handle's address then be given to a new one.
  static std::mutex mutex;
  static auto* const infos =
      new std::map<std::tuple<size_t, std::string, const Rule*>, OperatorInfo>();
  const std::scoped_lock lock(mutex);
  const std::tuple key(std::hash<c10::OperatorHandle>()(handle), c10::toString(handle.schema()),
                       find_user_rule(c10::toString(handle.operator_name())));
  const OperatorInfo& info = infos->try_emplace(key, handle).first->second;
  seen[handle] = {&info, generation};
  return info;
}

}  // namespace shardwright
