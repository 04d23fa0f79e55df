#pragma once

#include "shardwright/runtime/dispatch/decision.h"

// The gradient of a large embedding is zero in all but a few rows. It is kept as those rows until
// something reads it, so that a tied head's gradient can take them in place.

namespace shardwright {

// Whether `look_up_rows` gains anything for the weight of this call of `embedding`.
bool has_few_rows(const Invocation& call, const Decision& decision);
// Does `embedding` on this rank's shard of that weight.
at::Tensor look_up_rows(const Invocation& call, const Decision& decision, const at::Tensor& indices,
                        int64_t padding);

// Carries out autograd's sum of an earlier gradient and such rows, and returns false for any other
// call.
bool add_to_earlier_gradient(Invocation& call);

}  // namespace shardwright
