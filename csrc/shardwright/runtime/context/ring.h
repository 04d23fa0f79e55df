#pragma once

#include "shardwright/runtime/context/regrouping.h"
#include "shardwright/runtime/context/tile_kernels.h"

namespace shardwright {

// Runs attention among the ranks that have the same heads and different tokens. Each keeps its
// queries, and passes keys on to the next while it attends to them.
//
// Tensors are (tokens, rows, heads, features). `keys` have the values behind their own features.
class Ring {
 public:
  // The ranks lie along `parts`. `key_counts` are the tokens of each place.
  Ring(const DeviceMesh& mesh, const Parts& parts, Shape key_counts,
       std::shared_ptr<const Tiling> tiling, const Scoring& scoring);

  // Attends to the keys of every place. The result's `log_sum` is (tokens, rows, heads).
  // `sinks`, if defined, are each head's score for one more key, whose value is zero.
  Attended attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& sinks) const;

  // Returns the gradients of the queries and of the keys, in full precision.
  std::pair<at::Tensor, at::Tensor> gradients(const at::Tensor& queries, const at::Tensor& keys,
                                              const Attended& total,
                                              const at::Tensor& result_gradient) const;

 private:
  int size() const { return static_cast<int>(ranks_.size()); }
  // The place whose keys this rank has at a step.
  int source_at(int step) const { return (own_ + size() - step % size()) % size(); }
  // Sends what belongs to this step's keys, and gets what belongs to the next one's.
  Arriving pass_on(const at::Tensor& tensor, int step) const;

  const Group& group_;
  std::vector<int> ranks_;
  int own_;
  Shape key_counts_;
  std::shared_ptr<const Tiling> tiling_;
  Scoring scoring_;
};

}  // namespace shardwright
