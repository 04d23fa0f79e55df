#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardwright/core/shape.h"

namespace shardwright {

enum class NumberKind : uint8_t { kBoolean, kInteger, kFloating, kComplex };

struct OperandType {
  Shape shape;
  NumberKind kind = NumberKind::kFloating;
  int element_size = 4;
  bool written = false;
};

// The positions in `Call::operands` of the tensors that one argument holds. An absent entry of a
// list is -1, and an absent tensor has none.
struct OperandList {
  std::vector<int> positions;
};

struct Argument {
  std::string_view name;
  // Booleans are integers. A `dtype` argument is given as its kind.
  std::variant<std::monostate, int64_t, double, Shape, OperandList, NumberKind, std::string> value;
};

struct ResultType {
  Shape shape;
  Shape strides;
};
// An entry is empty for a result that the operator leaves undefined.
using InferredResults = std::optional<std::vector<std::optional<ResultType>>>;

// One call of an operator, as a rule sees it: shapes and plain arguments, and no data.
struct Call {
  std::vector<Argument> arguments;
  // Every tensor of the call, in order, with lists flattened.
  std::vector<OperandType> operands;
  // The element size of a `dtype` argument, or zero.
  int requested_size = 0;
  // Asks PyTorch for the results' shapes. That is slow, and gives nothing if it cannot tell.
  std::function<InferredResults()> inference;

  InferredResults infer_results() const { return inference ? inference() : std::nullopt; }
  const Shape& shape(int operand) const { return operands[operand].shape; }
  int dim_count(int operand) const { return static_cast<int>(shape(operand).size()); }
  int operand_count() const { return static_cast<int>(operands.size()); }

  // These give nothing when the overload has no such argument, or when it is None.
  std::optional<int64_t> integer(std::string_view name) const;
  std::optional<double> number(std::string_view name) const;
  std::optional<Shape> integers(std::string_view name) const;
  std::optional<NumberKind> kind(std::string_view name) const;
  std::optional<int> operand(std::string_view name) const;
  std::vector<int> operand_list(std::string_view name) const;
  bool flag(std::string_view name) const { return integer(name).value_or(0) != 0; }
};

// Thrown by a rule for a call that it does not cover. The operator then runs on whole tensors, so a
// malformed call gets PyTorch's own error, on every rank.
struct NotCovered : std::exception {};

inline void covered_if(bool condition) {
  if (!condition) throw NotCovered();
}

template <typename Value>
Value required(std::optional<Value> value) {
  if (!value) throw NotCovered();
  return std::move(*value);
}

// Counts a negative `dim` from the end.
int wrap_dim(int64_t dim, int dim_count);

}  // namespace shardwright
