#pragma once

#include "shardwright/runtime/dispatch/decision.h"

// Running an operator on shards that are already where a decision wants them.

namespace shardwright {

// Brings the operands of a call on flat ragged shards into one shape.
void flatten_operands(Invocation& call, const Decision& decision);

// Runs the operator or its kernel. An error that only some ranks can see is raised on all.
void run_on_shards(Invocation& call, const Decision& decision);

}  // namespace shardwright
