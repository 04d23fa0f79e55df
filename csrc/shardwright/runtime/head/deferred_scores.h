#pragma once

#include <mutex>

#include "shardwright/runtime/dispatch/invocation.h"
#include "shardwright/runtime/head/head_tiles.h"
#include "shardwright/runtime/tensor/pending_shard.h"
#include "shardwright/runtime/tensor/write_watch.h"

// Logits that are computed only if something reads them. They are an ordinary distributed tensor
// with an ordinary autograd graph, whose shard is pending. Views, casts, scaling and capping defer
// their results too, and the losses of fused_losses.h work without the values.

namespace torch::autograd {
struct Node;
}

namespace shardwright {

// What the backward pass of one call of a head needs, besides its saved tensors.
struct HeadGradients {
  // Leaves a loss's gradient for the head's node, which the same backward pass then comes to.
  void post(const ScoreGradient& gradient);
  std::vector<ScoreGradient> take();

  HeadTiles tiles;
  const torch::autograd::Node* node = nullptr;
  std::vector<ScoreGradient> posted;
  int graph_task = -1;
};

class DeferredScores;

// One call of a head.
struct HeadCall {
  HeadTiles::Operands operands() const { return {hidden, *weights}; }

  at::Tensor hidden;
  // Null once no loss will be fused.
  std::shared_ptr<const HeadWeights> weights;
  std::shared_ptr<HeadGradients> gradients;
  // The rows of all ranks.
  int64_t row_count = 0;
  // The classes, and those of this rank.
  Factor classes;
  Range own_classes;

  // Its logits, and all that has been deferred from them, in the order of their making.
  std::vector<std::weak_ptr<DeferredScores>> scores;
  bool is_read = false;
  bool has_fused_loss = false;
  std::recursive_mutex mutex;
};

// The memory of a deferred tensor and its views: a dense matrix with a row of transformed logits in
// each of its rows.
class DeferredScores final : public PendingShard {
 public:
  // Returns those behind a tensor whose dimension `dim` has all the classes, if a loss may use them
  // in its place. All ranks that split the classes get the same answer.
  static std::shared_ptr<DeferredScores> behind(const at::Tensor& tensor, int64_t dim);
  // Whether such a tensor no longer has the values that it was made with.
  static bool is_written(const at::Tensor& tensor);
  // The dimension of such a tensor that has the classes, or -1.
  static int64_t class_dim_of(const at::Tensor& tensor);

  // Makes a tensor that is laid out like `source`, with `strides`. Once something reads it,
  // `compute` gets the shard of `source`.
  static at::Tensor derive(const at::Tensor& source, at::ScalarType type, const Shape& strides,
                           std::function<at::Tensor(const at::Tensor&)> compute);
  // Makes the logits themselves.
  static at::Tensor begin(const std::shared_ptr<HeadCall>& call, const LayoutRef& layout,
                          const DeviceMesh& mesh);
  static DeferredScores* of(const at::Tensor& tensor);

  void complete() override;
  // The head's row for each row of a tensor that views this, in the shape of its other dimensions.
  at::Tensor head_rows_of(const at::Tensor& tensor, int64_t dim) const;

  // The shard of such a tensor, without any of the other rows.
  at::Tensor compute_rows_of(const at::Tensor& tensor, int64_t dim) const;

  std::shared_ptr<HeadCall> head;
  ScoreTransform transform;
  // For log-probabilities, by the head's rows: the peak of this rank's classes, that of all, and
  // the logarithm of their mass.
  at::Tensor own_peak;
  at::Tensor peak;
  at::Tensor log_mass;

 private:
  static at::Tensor attach(const std::shared_ptr<DeferredScores>& own, const LayoutRef& layout,
                           const DeviceMesh& mesh, const Shape& strides);

  at::Tensor shard_;
  at::Tensor head_rows_;
  uint64_t stamp_ = 0;
  std::unique_ptr<WriteWatch> writes_;
  std::function<at::Tensor()> compute_;
};

// Carries out a cast, a copy, a scaling or a tanh of deferred scores, and returns false for any
// other call.
bool run_deferred(Invocation& call);

}  // namespace shardwright
