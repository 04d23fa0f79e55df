#pragma once

#include "shardwright/core/voting/vote.h"
#include "shardwright/runtime/comm/communicator.h"

// The one way in which ranks agree on the host. Votes are joined on the way up a tree, and the
// outcome comes back down it, so no rank handles more than a few votes however many ranks there
// are.

namespace shardwright {

// Joins the votes of `ranks`, which all call it, and may list them in any order. A failure is
// returned and not raised. `use` names the call in reports, and only calls of one `use` meet.
//
// Threads may agree at the same time if their uses differ. The first agreement among some ranks
// makes process groups, so it must come from the thread that trains.
Outcome agree(Communicator& job, const std::vector<int>& ranks, Vote vote, std::string_view use);

// How many agreements with other ranks this process has taken part in.
int64_t agreement_count();

}  // namespace shardwright
