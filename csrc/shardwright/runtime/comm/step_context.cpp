#include "shardwright/runtime/comm/step_context.h"

namespace shardwright {

// torch 2.11 has a fixed list of kinds. It uses this one only for mobile models.
StepContext* StepContext::current() {
  return dynamic_cast<StepContext*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
}

StepContext::Scope::Scope(std::shared_ptr<StepContext> context)
    : guard_(c10::DebugInfoKind::PRODUCER_INFO, std::move(context)) {}

}  // namespace shardwright
