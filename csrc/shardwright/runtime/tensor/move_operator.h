#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace shardwright {

// While it lives, each step of a move that communicates runs as the operator
// `shardwright::run_step`, so that a trace of a rank's local operators is a whole program. The
// operator also passes on a token, which keeps a compiler from reordering the steps.
class MoveRecording {
 public:
  using Runner = std::function<at::Tensor(const at::Tensor&)>;

  using Identity = std::array<const void*, 4>;

  MoveRecording();
  ~MoveRecording();
  MoveRecording(const MoveRecording&) = delete;
  MoveRecording& operator=(const MoveRecording&) = delete;

  // On any thread, but not within the operator.
  static bool is_active();
  // Steps with the same `identity` share a number, so that equal programs have equal code.
  static at::Tensor run(const Identity& identity, Runner runner, const at::Tensor& shard,
                        at::IntArrayRef result_shape);

  // Whether ranks have talked in any other way, which the trace then lacks.
  bool has_missed_calls() const;

 private:
  struct Listening;
  std::unique_ptr<Listening> listening_;
};

}  // namespace shardwright
