#pragma once

#include "shardwright/runtime/dispatch/invocation.h"

namespace shardwright {

// Runs a call under SHARDWRIGHT_CHECK=1. Ranks first compare its plain operands and numbers. Its
// results then take an origin from the operator and from everything that went into it.
void run_checked(Invocation& call, void (*run)(Invocation&));

}  // namespace shardwright
