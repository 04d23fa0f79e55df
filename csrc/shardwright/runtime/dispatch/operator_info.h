#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "shardwright/core/rules/table.h"

namespace shardwright {

class Invocation;
struct Decision;

// Replaces the operator where running it unchanged on the shards would be wrong. It finds the
// shards and local sizes on the stack, and leaves its results there.
using LocalKernel = void (*)(Invocation&, const Decision&);

// Carries out a call with other distributed operators, or returns false to leave it to its rule.
using Decomposition = bool (*)(Invocation&);

// What dispatch needs to know of an operator, read once from its schema and the rule table.
struct OperatorInfo {
  enum class Kind : uint8_t {
    kGeneral,
    kView,
    kInPlaceView,  // changes its argument's shape, as `t_` does
    kEach,         // applies to lists of tensors, element by element
    kCollective,   // one of c10d's own
  };

  explicit OperatorInfo(const c10::OperatorHandle& operator_handle);

  c10::OperatorHandle handle;
  // "aten::add.Tensor"
  std::string name;
  Kind kind = Kind::kGeneral;
  const Rule* rule = nullptr;
  LocalKernel kernel = nullptr;
  Decomposition decomposition = nullptr;
  bool is_builtin = false;
  bool takes_any_strides = false;
  bool is_random = false;
  // Whether its result, or the shape of that, may depend on its operands' elements.
  bool reads_data = false;
  bool is_class_loss = false;
  // `mm` or `addmm`, which can work on rows that are still arriving.
  bool is_product = false;
  // Whether it can do without the values of deferred scores, or of an embedding's gradient.
  bool may_defer = false;
  size_t argument_count = 0;
  std::vector<bool> argument_takes_tensors;
  std::vector<bool> writes_argument;
  bool writes = false;
  bool has_out_argument = false;
  // Whether a change of this argument's value can change the decision.
  std::vector<bool> argument_is_in_key;
  // For each result, the argument that it returns as it is, or -1.
  std::vector<int> returned_argument;
  mutable std::atomic<bool> has_warned = false;
};

const OperatorInfo& info_of(const c10::OperatorHandle& handle);

// "add" for aten::add.Tensor, and nothing for an operator of another namespace.
std::string aten_name(const c10::OperatorHandle& handle);

bool takes_tensors(const c10::Argument& argument);

// Whether it is a number to compute with, rather than a size, a dimension or a flag.
bool is_scalar_argument(const c10::Argument& argument);

// Whether the result shares memory with the first argument.
bool is_view_operator(const c10::FunctionSchema& schema);

}  // namespace shardwright
