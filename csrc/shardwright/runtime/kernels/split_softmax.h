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

// log(sum(exp(scores))) is `peak + log_mass`. The two stay apart because their sum would round away
// the second when scores are large.
struct Normalizer {
  at::Tensor peak;
  at::Tensor log_mass;
};

// What one rank knows of each row, as (rows, 1, positions).
struct LocalStatistics {
  at::Tensor peak;
  // The sum of exp(score - peak), of the weights, and of weight * (score - peak).
  at::Tensor mass;
  at::Tensor weight;
  at::Tensor weighted;
  // Where the mass must be rounded as softmax_lanes.h says: its lanes, and a function that returns
  // what this rank adds to those of the ranks before it, given the whole row's peak.
  at::Tensor lanes;
  std::function<at::Tensor(const at::Tensor& peak, const at::Tensor& carried)> continue_lanes;
};

struct JoinedStatistics {
  at::Tensor loss;
  at::Tensor weight;
  Normalizer normalizer;
};

// The largest local score of each row, kept finite so that differences from it are never NaN.
at::Tensor local_peak(const at::Tensor& scores, at::ScalarType type);
bool follows_cpu_lanes(const at::Tensor& scores, const ClassShard& classes);
JoinedStatistics join_statistics(const LocalStatistics& own, const ClassShard& classes,
                                 const Group& group);

// The gradient of the scores, from that of their log-probabilities `result`.
at::Tensor log_softmax_gradient(const at::Tensor& gradient, const at::Tensor& result, int64_t dim,
                                const Group& group);
// Fails in a backward pass that makes a graph.
void refuse_second_derivative();

// -sum(weights * log_softmax(scores)) of shape (rows, 1, positions), the same on all ranks. It
// takes one all-gather of a few numbers a row, one all-reduce more for many classes on a CPU, and
// no collective backward.
at::Tensor split_cross_entropy(const at::Tensor& scores, const ClassWeights& weights,
                               const ClassShard& classes, const Group& group);

// One collective forward and one backward.
at::Tensor split_log_softmax(const at::Tensor& scores, const Group& group);

}  // namespace shardwright
