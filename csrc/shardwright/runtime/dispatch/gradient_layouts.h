#pragma once

#include "shardwright/runtime/dispatch/invocation.h"

// Dispatch decides each operator of a backward pass from its operands alone. For a few, only the
// forward pass shows how the gradient should lie, so their autograd nodes are told.

namespace shardwright {

// For the results of a sum or a mean over a split dimension, and for the pieces of a dimension
// that has stayed split. Their gradients come to their node in the results' own layouts. A
// statistic's gradient is thus reduced while it is small, and pieces' gradients join as they were.
void keep_gradient_layouts(const at::Tensor& operand, at::TensorList results);

// Puts a slice's gradient into zeros that lie as the sliced tensor did, if its node knows how.
bool slice_gradient_in_segments(Invocation& call);

}  // namespace shardwright
