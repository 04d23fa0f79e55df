#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <map>
#include <optional>

#include "shardwright/core/layout/axis_part.h"

namespace shardwright {

class DeviceMesh;
class MicroBatchRandomness;

// Holds what one step owns. The executor makes it, and passes it to whatever the step runs.
//
// A model's operators cannot take it as an argument, so it travels in the thread-local state that
// autograd hands to its own threads. Other threads, such as a loader's, never see it.
struct StepContext : c10::DebugInfoBase {
  // Null outside a step.
  static StepContext* current();

  // Makes a context the current one for as long as it lives.
  class Scope {
   public:
    explicit Scope(std::shared_ptr<StepContext> context);

   private:
    c10::DebugInfoGuard guard_;
  };

  // The mesh that this rank computes on. If it is a pipeline's stage, it runs apart from the
  // others.
  const DeviceMesh* mesh = nullptr;
  // Along these parts of `data_mesh`, each replica runs a program of its own.
  const DeviceMesh* data_mesh = nullptr;
  Parts independent_parts;
  // The caller's own object for the step, if it has one.
  void* owner = nullptr;

  // These describe the action that is running.
  int stage = -1;
  bool is_filler = false;
  MicroBatchRandomness* randomness = nullptr;

  // By layer, the tokens that this rank has sent to each expert.
  std::map<int64_t, at::Tensor> expert_loads;

  // The first error of this rank, and its text for the others.
  std::exception_ptr error;
  std::optional<std::string> failure;
};

}  // namespace shardwright
