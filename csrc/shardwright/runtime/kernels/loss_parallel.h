#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include "shardwright/runtime/comm/device_mesh.h"

namespace shardwright {

// The fused loss runs whenever classes are split. This context states that they must be.
struct LossParallelState {
  bool active = false;
  bool strict = true;
  // Null to accept any axes of the logits' own mesh.
  const DeviceMesh* mesh = nullptr;
};

// The state belongs to the caller's thread and asyncio task, which only the bindings can see.
using LossParallelSource = LossParallelState (*)();
void set_loss_parallel_source(LossParallelSource source);
LossParallelState current_loss_parallel();

// What is wrong with logits in this layout, or nothing.
std::string check_class_split(const Layout& logits, const DeviceMesh& mesh,
                              const LossParallelState& state);

// Collects what each classification loss on this thread divides by, for as long as it lives. That
// is the weight of a micro-batch in its step, however the model shifts or masks its labels.
class LabelCounter {
 public:
  LabelCounter();
  ~LabelCounter();
  LabelCounter(const LabelCounter&) = delete;
  LabelCounter& operator=(const LabelCounter&) = delete;

  static LabelCounter* current();

  std::vector<at::Tensor> counts;
  // The result of the last loss that was counted.
  at::Tensor last_loss;
  // False once a loss has left the dividing to its caller, who may not divide by the count.
  bool saw_only_means = true;
  bool ignores_metrics = at::GradMode::is_enabled();

 private:
  LabelCounter* previous_;
};

}  // namespace shardwright
