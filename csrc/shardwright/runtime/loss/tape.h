#pragma once

#include "shardwright/core/loss/row_owners.h"
#include "shardwright/runtime/loss/operator_call.h"

namespace shardwright {

// Returns the entries along `dim` that lie in the ranges. One range gives a view.
at::Tensor take_ranges(const at::Tensor& tensor, int64_t dim, const std::vector<Range>& ranges);

// Records the part of a loss that needs several micro-batches at once, so that it can run when all
// have given their pieces of its inputs.
class LossTape {
 public:
  // A value that the micro-batches make together, with one micro-batch's piece of it.
  struct Input {
    at::Tensor piece;
    Shape shape;
    at::ScalarType type = at::kFloat;
    // The piece is these entries along `dim`. Without a dim, the pieces are the terms of a sum.
    std::optional<int64_t> dim;
    std::vector<Range> ranges;
    // The first operator that has needed it.
    std::string reader;
  };

  // Values are numbers. Each has a meta tensor, which shares memory where the real one will.
  int add_input(Input input, const at::Tensor& like);
  int add_constant(const at::Tensor& tensor);
  // Returns -1 for a result that the operator leaves undefined.
  std::vector<int> add_call(const OperatorCall& call, std::vector<int> operands);
  const at::Tensor& meta(int value) const { return values_[value].meta; }

  // Drops all that `result` does not depend on.
  void finish(int result);
  const std::vector<Input>& inputs() const { return inputs_; }
  size_t call_count() const { return calls_.size(); }
  // Names a call that draws random numbers, which could not be those of one process.
  std::optional<std::string> random_call() const;
  // Frees the pieces and their graphs.
  void drop_pieces();

  // Takes a whole value for each input.
  at::Tensor run(const Tensors& inputs) const;

 private:
  struct Value {
    at::Tensor meta;
    at::Tensor constant;
  };
  struct Entry {
    OperatorCall call;
    std::vector<int> operands;
    std::vector<int> results;
    bool has_gradients = false;
  };

  int add_value(Value value);

  std::vector<Value> values_;
  std::vector<Entry> calls_;
  std::vector<Input> inputs_;
  std::vector<int> value_of_input_;
  int result_ = -1;
};

// Attention counts as random to PyTorch even without dropout.
bool draws_random_numbers(const OperatorCall& call);

}  // namespace shardwright
