#pragma once

#include "shardwright/runtime/head/deferred_scores.h"
#include "shardwright/runtime/kernels/split_softmax.h"

// The autograd nodes of fused losses. A loss's node posts its gradient to the head's, and sends no
// tensor through the nodes between the two. Where somebody could see that, as through a hook on the
// logits, it computes the scores after all, and sends their whole gradient.

namespace shardwright {

// Describes values of the form `softmax_weight * logsumexp(scores) - sum(weights * scores)`. Its
// tensors are vectors over this rank's rows of the scores, and undefined ones count as zero.
struct RowFormula {
  std::shared_ptr<HeadGradients> gradients;
  ScoreTransform transform;
  int64_t head_row_count = 0;
  // The peak of this rank's classes, in each of the head's rows.
  at::Tensor head_peak;

  int64_t dim = 0;
  // Which of the head's rows they are.
  at::Tensor rows;
  // If so, the scores are log-probabilities, which have the first term in them already.
  bool are_normalized = false;
  ClassWeights weights;
  at::Tensor softmax_weight;
  Normalizer normalizer;
};

at::Tensor with_score_gradient(const at::Tensor& values, const at::Tensor& scores,
                               const RowFormula& formula);

// `make` returns the deferred log-probabilities of the scores' last dimension.
at::Tensor with_log_softmax_gradient(const at::Tensor& scores,
                                     const std::function<at::Tensor()>& make, const Group& group);

}  // namespace shardwright
