#pragma once

#include "shardwright/runtime/dispatch/operator_info.h"

namespace shardwright {

using Tensors = std::vector<at::Tensor>;

// An operator with its arguments, which can be run on other tensors than it was given.
class OperatorCall {
 public:
  OperatorCall(const OperatorInfo& info, torch::jit::Stack arguments);

  const OperatorInfo& info() const { return *info_; }
  // Whether it is one of these ATen operators, in any overload, in place or not.
  bool is(std::initializer_list<std::string_view> names) const;
  // Every tensor among the arguments, with lists flattened.
  const Tensors& operands() const { return operands_; }
  // The position of the argument that an operand is in.
  size_t argument_of(size_t operand) const { return argument_of_[operand]; }
  const torch::jit::Stack& arguments() const { return arguments_; }
  bool has(std::string_view name) const;
  const c10::IValue& argument(std::string_view name) const;

  // These return a changed copy.
  OperatorCall with(std::string_view name, c10::IValue value) const;
  OperatorCall on(const Tensors& operands) const;
  // Any device that it names becomes the meta device.
  OperatorCall on_meta(const Tensors& operands) const;

  // What the rule table says of it, if anything.
  std::optional<Signature> signature() const;
  // Whether all its results are tensors.
  bool returns_tensors() const;
  // Returns its tensors, with lists flattened.
  Tensors run() const;
  // Turns such tensors back into its results.
  torch::jit::Stack results_from(const Tensors& tensors) const;

 private:
  const OperatorInfo* info_;
  torch::jit::Stack arguments_;
  Tensors operands_;
  std::vector<size_t> argument_of_;
};

// A tensor without data, with another's sizes, strides and type.
at::Tensor meta_like(const at::Tensor& tensor);

}  // namespace shardwright
