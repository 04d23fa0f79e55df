#pragma once

#include <ATen/core/Tensor.h>

#include "shardwright/core/shape.h"
#include "shardwright/runtime/head/head_weights.h"
#include "shardwright/runtime/head/score_transform.h"

// The arithmetic of a fused head and loss, on one rank's plain tensors. A *tile* has the logits of
// all rows for a run of classes. Cutting the classes, and not the rows, lets the backward pass
// write each part of the weight's gradient once.

namespace shardwright {

// Runs a function of plain tensors compiled. Functions with one key do the same.
using TileFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;
using TileCompiler = std::function<std::vector<at::Tensor>(
    const std::string& key, const TileFunction&, const std::vector<at::Tensor>&)>;

// For each row, of its transformed logits.
struct RowStatistics {
  at::Tensor peak;
  // The sum of exp(score - peak), and where that follows PyTorch's CPU kernel, its lanes.
  at::Tensor mass;
  at::Tensor lanes;
  // The sum of score - peak, if it was asked for.
  at::Tensor sum;
};

// The gradient of transformed logits, in a form that does not grow with the classes. A row has
// `for_mass * exp(score - peak) + for_all`, and the entries add to single scores.
struct ScoreGradient {
  void add(const ScoreGradient& other);

  ScoreTransform transform;
  // The first two are undefined together, and the third may be too.
  at::Tensor peak;
  at::Tensor for_mass;
  at::Tensor for_all;
  at::Tensor entry_rows;
  at::Tensor entry_classes;
  at::Tensor entries;
};

class HeadTiles {
 public:
  struct Operands {
    at::Tensor hidden;
    HeadWeights weights;
  };

  // No tile has more logits than `most_rows` whole rows, if that is positive. With `parks`, logits
  // wait for the backward pass in the memory that the weight's gradient will take.
  HeadTiles(const Operands& operands, int64_t most_rows, bool parks, TileCompiler compiler);

  // `lane_count` is that of softmax_lanes.h, or zero for an accurate sum. The classes are numbered
  // from `first_class`.
  RowStatistics statistics(const Operands& operands, const ScoreTransform& transform,
                           int64_t first_class, int64_t lane_count, bool wants_sum);
  // Adds exp(score - peak) to lanes that other ranks have begun.
  void continue_lanes(const Operands& operands, const ScoreTransform& transform,
                      int64_t first_class, const at::Tensor& peak, const at::Tensor& lanes);
  // Returns one transformed logit for each of `rows`. `peak` is that of the statistics, if known.
  static at::Tensor pick(const Operands& operands, const ScoreTransform& transform,
                         const at::Tensor& rows, const at::Tensor& classes, const at::Tensor& peak);

  // Returns the gradients of the hidden states, the weight and the bias, as far as they are wanted.
  std::array<at::Tensor, 3> backward(const Operands& operands,
                                     const std::vector<ScoreGradient>& gradients,
                                     std::array<bool, 3> is_wanted);
  void forget_parked() { parking_.reset(); }

 private:
  struct Known {
    ScoreTransform transform;
    int64_t lane_count = 0;
    RowStatistics statistics;
  };

  std::vector<Range> tiles() const;
  // The result is not to be written.
  at::Tensor logits_of(const Operands& operands, Range tile) const;
  std::vector<at::Tensor> run(const std::string& name, const ScoreTransform& transform,
                              const TileFunction& function,
                              const std::vector<at::Tensor>& tensors) const;
  at::Tensor gradient_of(const at::Tensor& logits, Range tile, const ScoreGradient& gradient) const;

  int64_t class_count_;
  int64_t width_;
  int64_t parked_rows_;
  TileCompiler compiler_;
  std::vector<Known> known_;
  // It has the weight's shape, and each tile's first rows in the place of that tile's classes.
  at::Tensor parking_;
  bool is_parked_ = false;
};

}  // namespace shardwright
