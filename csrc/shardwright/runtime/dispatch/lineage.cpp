#include "shardwright/runtime/dispatch/lineage.h"

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/consistency.h"

namespace shardwright {
namespace {

// The target of a copy may hold anything.
bool is_only_overwritten(const Invocation& call, const Operand& operand) {
  return operand.is_written && (call.info.has_out_argument || call.info.name.ends_with("copy_"));
}

// Everything that ranks pass as plain values, and must agree on.
struct PlainValues {
  uint64_t hash = 0;
  std::string text;

  void add(uint64_t value_hash, const std::string& value_text) {
    hash = mix_hash(hash, value_hash);
    text += (text.empty() ? " with " : " and ") + value_text;
  }
};

PlainValues plain_values_of(const Invocation& call) {
  PlainValues values{hash_bytes(0, call.info.name)};
  for (const Operand& operand : call.operands) {
    if (operand.impl != nullptr || is_only_overwritten(call, operand)) continue;
    values.add(fingerprint(operand.tensor), describe_plain(operand.tensor));
  }
  for (size_t index = 0; index < call.info.argument_count; ++index) {
    const c10::Argument& argument = call.info.handle.schema().arguments()[index];
    const c10::IValue& value = call.slot(index);
    const bool is_list_of_numbers =
        value.isList() && !value.toListRef().empty() && value.toListRef()[0].isDouble();
    if (!is_list_of_numbers && (!is_scalar_argument(argument) || value.isNone())) continue;
    const std::string text = concatenate(argument.name(), "=", value);
    values.add(hash_bytes(0, text), text);
  }
  return values;
}

void set_origins(const c10::IValue& result, uint64_t& origin) {
  if (result.isTensorList()) {
    for (const c10::IValue& element : result.toListRef()) set_origins(element, origin);
  } else if (result.isTensor()) {
    origin = mix_hash(origin, 1);
    if (DistributedImpl* impl = distributed_impl(result.toTensor())) impl->set_origin(origin);
  }
}

}  // namespace

void run_checked(Invocation& call, void (*run)(Invocation&)) {
  const DeviceMesh& mesh = call.mesh();
  const PlainValues plain = plain_values_of(call);
  if (!plain.text.empty() && call.info.kind != OperatorInfo::Kind::kCollective) {
    mesh.lockstep_group().expect_same(plain.hash, call.info.name + plain.text,
                                      "a plain operand counts as replicated, but ranks differ",
                                      mesh.device());
  }
  uint64_t origin = plain.hash;
  for (const Operand& operand : call.operands) {
    if (operand.impl != nullptr) origin = mix_hash(origin, operand.impl->origin());
  }
  for (size_t index = 0; index < call.info.argument_count; ++index) {
    const c10::IValue& value = call.slot(index);
    if (value.isInt() || value.isIntList()) origin = hash_bytes(origin, concatenate(value));
  }
  {
    const PurposeScope purpose({call.info.name, {}, origin});
    run(call);
  }
  for (const Operand& operand : call.operands) {
    if (operand.is_written) set_origins(operand.tensor, origin);
  }
  for (size_t index = 0; index < call.slot_count(); ++index) set_origins(call.slot(index), origin);
}

}  // namespace shardwright
