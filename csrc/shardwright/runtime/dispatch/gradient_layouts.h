#pragma once

#include "shardwright/runtime/dispatch/invocation.h"

// Dispatch decides each operator of a backward pass from its operands alone. For a few, only the
// forward pass shows how the gradient should lie, so their autograd nodes are told.

namespace shardwright {

// For a pending sum that an operator has had to reduce, to `reduced`. All that made it needs its
// gradient reduced, so that is done once, here, before a branch or a broadcast multiplies it.
void reduce_gradient_with(const at::Tensor& pending, const Layout& reduced);

// For the pieces of a dimension that has stayed split. Their gradients then join as they were cut.
void keep_layouts_of_pieces(const at::Tensor& operand, at::TensorList pieces);

// Puts a slice's gradient into zeros that lie as the sliced tensor did, if its node knows how.
bool slice_gradient_in_segments(Invocation& call);

}  // namespace shardwright
