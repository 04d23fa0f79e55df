#pragma once

#include "shardwright/runtime/dispatch/invocation.h"

namespace shardwright {

// Registers our kernels with PyTorch's dispatcher. Call it before making a distributed tensor.
void install_dispatch();

// Makes sure that `dispatch` sees an operator, even one that has a kernel for all devices.
void catch_operator(const c10::OperatorHandle& handle);

// The kernel of every operator that has a distributed operand, below autograd.
void dispatch(const c10::OperatorHandle& handle, torch::jit::Stack* stack);

// Has `run` carry out the call, while it is captured or checked if that is asked for.
void run_observed(Invocation& call, void (*run)(Invocation&));

// `_foreach_` operators and fused optimizers. Returns false for fused lists that do not line up.
bool run_on_each(Invocation& call);

// Brings operands of one number to the mesh of the others, and calls again. Fails for any others.
void run_on_one_mesh(Invocation& call);

// Runs `item` and the like on a stage's tensors for every rank. Returns false for any other call.
bool run_for_observers(Invocation& call);

// For replicated operands without data. Returns false unless it is a pointwise call on one shape.
bool run_pointwise_on_shapes(Invocation& call);

// For a rank outside the mesh. Returns false unless the call only writes in place.
bool skip_write(Invocation& call);

// `t_`, `squeeze_`, `resize_` and the like.
void run_in_place_view(Invocation& call);

// Fails if a running stage of a pipeline is about to read a tensor whose data another stage has.
void expect_data_in_stage(const DistributedImpl& tensor);

}  // namespace shardwright
