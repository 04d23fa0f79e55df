#pragma once

#include "shardwright/core/rules/strategy.h"
#include "shardwright/runtime/dispatch/decision_key.h"
#include "shardwright/runtime/tensor/move.h"

namespace shardwright {

// How one operator runs for given shapes, layouts and arguments: all that can be worked out once.
struct Decision {
  struct Input {
    LayoutRef from;
    LayoutRef to;
    // Null if the operand stays as it is.
    MoveRef move;
    // For a moved operand that is written or viewed.
    MoveRef move_back;
    bool is_read = true;
  };
  struct Output {
    LayoutRef layout;
    // Global sizes and strides. A view's offset counts from its base's.
    at::Tensor skeleton;
    Shape local_sizes;
    Shape local_strides;
  };

  // An argument that gives sizes, as they are for this rank's shards.
  struct LocalArgument {
    size_t index = 0;
    Shape sizes;
    c10::IValue boxed;
  };

  std::vector<Input> inputs;
  // Without a rule the operator runs on whole tensors, and the results are as they come.
  bool has_rule = false;
  std::vector<Output> outputs;
  std::vector<LocalArgument> local_arguments;
  // Whether it is enough to call the operator on the shards, with at most one list of local sizes.
  bool runs_as_it_is = false;
  // The parts over which ranks do different work.
  Parts split_parts;
  // Those over which one rank may refuse its values while the others accept theirs.
  Parts refusal_parts;
  bool refuses_integers = false;
  // Set if the operator runs on flat shards of this ragged layout.
  LayoutRef flat;
  // Why the `loss_parallel` context is not content with this call, if it is not.
  std::string complaint;
};

// Cached by thread, for a bounded number of different calls.
std::shared_ptr<const Decision> decide(const Invocation& call);
// For a call with an operand that is not replicated. Null if this thread has not decided it.
std::shared_ptr<const Decision> known_decision(const DecisionKey& key);

}  // namespace shardwright
