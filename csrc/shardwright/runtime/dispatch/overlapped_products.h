#pragma once

#include "shardwright/runtime/dispatch/decision.h"

namespace shardwright {

// Runs `mm` or `addmm` a piece at a time, if a factor is still being gathered or its result is
// wished to be scattered. Otherwise it waits for the factors, and returns false. The operands must
// not have been passed yet.
bool run_overlapped(Invocation& call, const Decision& decision);

}  // namespace shardwright
