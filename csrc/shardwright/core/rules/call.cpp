#include "shardwright/core/rules/call.h"

namespace shardwright {
namespace {

template <typename Value>
std::optional<Value> find(const Call& call, std::string_view name) {
  for (const Argument& argument : call.arguments) {
    const auto* value = std::get_if<Value>(&argument.value);
    if (value != nullptr && argument.name == name) return *value;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int64_t> Call::integer(std::string_view name) const {
  return find<int64_t>(*this, name);
}

std::optional<double> Call::number(std::string_view name) const {
  if (const auto whole = integer(name)) return static_cast<double>(*whole);
  return find<double>(*this, name);
}

std::optional<Shape> Call::integers(std::string_view name) const {
  if (const auto single = integer(name)) return Shape{*single};
  return find<Shape>(*this, name);
}

std::optional<NumberKind> Call::kind(std::string_view name) const {
  return find<NumberKind>(*this, name);
}

std::vector<int> Call::operand_list(std::string_view name) const {
  return find<OperandList>(*this, name).value_or(OperandList{}).positions;
}

std::optional<int> Call::operand(std::string_view name) const {
  const std::vector<int> positions = operand_list(name);
  if (positions.size() != 1) return std::nullopt;
  return positions[0];
}

int wrap_dim(int64_t dim, int dim_count) {
  covered_if(dim >= -dim_count && dim < dim_count);
  return static_cast<int>(dim < 0 ? dim + dim_count : dim);
}

}  // namespace shardwright
