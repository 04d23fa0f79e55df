#pragma once

#include "shardwright/runtime/dispatch/operator_info.h"

namespace shardwright {

// Adds a call's arguments to `call`, as rules see them. Its tensors are numbered in their order.
void describe_arguments(const OperatorInfo& info, c10::ArrayRef<c10::IValue> values, Call& call);

// Asks PyTorch for the shapes of a call's results.
InferredResults run_on_meta(const OperatorInfo& info, c10::ArrayRef<c10::IValue> values);

}  // namespace shardwright
