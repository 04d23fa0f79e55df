#include "shardwright/runtime/comm/purpose.h"

#include <atomic>

namespace shardwright {
namespace {

thread_local Purpose thread_purpose;
std::atomic<bool> checking = false;

}  // namespace

const Purpose& current_purpose() { return thread_purpose; }

PurposeScope::PurposeScope(const Purpose& purpose) : previous_(thread_purpose) {
  if (!purpose.operation.empty()) thread_purpose.operation = purpose.operation;
  if (!purpose.step.empty()) thread_purpose.step = purpose.step;
  if (purpose.origin) thread_purpose.origin = purpose.origin;
}

PurposeScope::~PurposeScope() { thread_purpose = previous_; }

bool is_checking() { return checking.load(std::memory_order_relaxed); }
void set_checking(bool checks) { checking = checks; }

}  // namespace shardwright
