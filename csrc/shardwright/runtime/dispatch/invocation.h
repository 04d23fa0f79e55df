#pragma once

#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>

#include "shardwright/runtime/dispatch/operator_info.h"
#include "shardwright/runtime/tensor/impl.h"

namespace shardwright {

struct Operand {
  at::Tensor tensor;
  // Null for a plain tensor.
  DistributedImpl* impl = nullptr;
  // What the local operator is given in its place.
  at::Tensor local;
  // Null if it is replicated. A pending sum that is already known counts as reduced.
  LayoutRef layout;
  int argument = 0;
  bool is_written = false;
};

// A replica has only its own experts, and could give the others no gradient for its loss.
inline bool is_expert_of_others(const DistributedImpl& split) {
  const Parts& apart = split.mesh().independent_parts();
  return split.gradient_is_deferred() && !apart.empty() && at::GradMode::is_enabled() &&
         overlap(split.layout_if_any()->split_parts(), apart);
}

OperandType type_of(const at::Tensor& tensor);

inline bool holds_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

inline bool is_list_of_tensors(const c10::IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

// One call of an operator with at least one distributed operand, on the dispatcher's stack.
class Invocation {
 public:
  Invocation(const OperatorInfo& operator_info, torch::jit::Stack& stack);

  const OperatorInfo& info;
  // Every tensor among the arguments, with lists flattened.
  c10::SmallVector<Operand, 4> operands;

  const DeviceMesh& mesh() const { return *mesh_; }
  // Whether every operand is replicated or plain.
  bool is_replicated() const { return is_replicated_; }
  bool is_shape_only() const { return shape_only_device_.has_value(); }
  // Whether it cannot run on shapes alone.
  bool needs_data() const;
  // The device that a result with this shard reports.
  c10::Device device_of(const at::Tensor& local) const {
    return shape_only_device_ ? *shape_only_device_ : local.device();
  }

  // The arguments before the call, and the results after it.
  c10::IValue& slot(size_t index) { return stack_[base_ + index]; }
  const c10::IValue& slot(size_t index) const { return stack_[base_ + index]; }
  size_t slot_count() const { return stack_.size() - base_; }
  std::optional<size_t> index_of(std::string_view argument) const;
  c10::IValue& argument(std::string_view name);

  bool has_one_mesh() const { return other_mesh_ == nullptr; }
  // Fails if distributed operands are on different meshes.
  void expect_one_mesh() const;

  // The call as rules see it. Its inference borrows this invocation, and needs its arguments.
  Call describe() const;

  // Views, products and operators that `may_defer` are given shards that may be pending, and must
  // see to that.
  bool is_arriving() const;
  void await_operands() const;

  // Puts each operand's `local` in its place on the stack, as a meta tensor if any is shape-only.
  void pass_locals();
  void pass_as_they_are();
  void call_operator() { info.handle.callBoxed(stack_); }
  template <typename... Results>
  void set_results(Results&&... results) {
    stack_.resize(base_);
    (stack_.emplace_back(std::forward<Results>(results)), ...);
  }

  // Replaces each new result with `wrap(shard, its position among all tensor results)`. An argument
  // that is returned, as by `add_`, becomes the caller's own tensor again.
  template <typename Wrap>
  void wrap_results(const Wrap& wrap);

  // Tells the views and bases of the operands that have been written.
  void note_writes() const;

 private:
  void add_operand(const at::Tensor& tensor, int argument);
  void check_use_of_flat_shards() const;
  c10::IValue original_argument(int argument) const;

  torch::jit::Stack& stack_;
  size_t base_;
  const DeviceMesh* mesh_ = nullptr;
  const DeviceMesh* other_mesh_ = nullptr;
  bool is_replicated_ = true;
  bool has_flat_shard_ = false;
  std::optional<c10::Device> shape_only_device_;
};

template <typename Wrap>
void Invocation::wrap_results(const Wrap& wrap) {
  size_t position = 0;
  for (size_t index = 0; index < slot_count(); ++index) {
    c10::IValue& result = slot(index);
    if (info.writes && info.returned_argument[index] >= 0) {
      result = original_argument(info.returned_argument[index]);
      ++position;
    } else if (result.isTensor()) {
      at::Tensor& tensor = result.toTensor();
      if (tensor.defined()) tensor = wrap(std::move(tensor), position);
      ++position;
    } else if (result.isTensorList()) {
      c10::List<at::Tensor> wrapped;
      for (const c10::IValue& shard : result.toListRef()) {
        wrapped.push_back(shard.toTensor().defined() ? wrap(shard.toTensor(), position)
                                                     : at::Tensor());
        ++position;
      }
      result = std::move(wrapped);
    }
  }
}

}  // namespace shardwright
