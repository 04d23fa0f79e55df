#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace shardwright {

// Why this thread talks to other ranks. It goes into error messages, and under SHARDWRIGHT_CHECK=1
// ranks compare it.
struct Purpose {
  // "aten::mm", "full_tensor"
  std::string_view operation;
  // The step of a reshard plan.
  std::string_view step;
  // Tells apart tensors that look alike. See `DistributedImpl::origin`.
  std::optional<uint64_t> origin;
};

const Purpose& current_purpose();

// Overrides the fields that are given, for as long as it lives.
class PurposeScope {
 public:
  explicit PurposeScope(const Purpose& purpose);
  ~PurposeScope();
  PurposeScope(const PurposeScope&) = delete;
  PurposeScope& operator=(const PurposeScope&) = delete;

 private:
  Purpose previous_;
};

// Whether ranks compare each collective and each plain operand. All ranks must agree on it.
bool is_checking();
void set_checking(bool checks);

}  // namespace shardwright
