#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/runtime/comm/group.h"

// Softmax over a dimension whose classes are split among the ranks of a group. Scores are shards of
// shape (rows, local classes, positions), and any rank may have no classes.

namespace shardwright {

// How much each class's log-probability counts in a row's loss. Undefined tensors count as zero.
struct ClassWeights {
  // Broadcasts against the scores. Probability targets and label smoothing go here.
  at::Tensor dense;
  // One more weight for the local class `index`, each of shape (rows, 1, positions).
  at::Tensor index;
  at::Tensor at_index;
};

// This rank's classes start at `first`, of `count` in all.
struct ClassShard {
  int64_t first = 0;
  int64_t count = 0;
};

// -sum(weights * log_softmax(scores)) of shape (rows, 1, positions), the same on all ranks. It
// takes one all-gather of a few numbers a row, one all-reduce more for many classes on a CPU, and
// no collective backward.
at::Tensor split_cross_entropy(const at::Tensor& scores, const ClassWeights& weights,
                               const ClassShard& classes, const Group& group);

// One collective forward and one backward.
at::Tensor split_log_softmax(const at::Tensor& scores, const Group& group);

}  // namespace shardwright
