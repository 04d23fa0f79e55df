#pragma once

#include "shardwright/runtime/dispatch/invocation.h"
#include "shardwright/runtime/kernels/split_softmax.h"

// What can be computed of deferred scores without their values, a tile at a time.

namespace shardwright {

// Whether `fused_class_loss` takes these scores, which are logits or else log-probabilities.
bool can_fuse_class_loss(const at::Tensor& scores, int64_t dim, bool takes_logits);
// As `split_cross_entropy`, for distributed scores. Dense weights must be alike within each row.
// For log-probabilities it gives this rank's term, and needs each row's weight over all ranks.
at::Tensor fused_class_loss(const at::Tensor& scores, int64_t dim, const ClassWeights& weights,
                            const at::Tensor& whole_weight);

// Carries out `log_softmax`, `logsumexp` or `gather` along the classes of deferred scores, and
// returns false for any other call. It runs above autograd.
bool run_fused(Invocation& call);

}  // namespace shardwright
