#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/DispatchKeySet.h>

namespace shardwright {

// PyTorch's own autograd kernel is registered for every backend, so it is also found under this
// key.
inline c10::DispatchKeySet with_usual_autograd(c10::DispatchKeySet keys) {
  return keys.remove(c10::DispatchKey::AutogradFunctionality).add(c10::DispatchKey::AutogradOther);
}

// The gradient of a write through a view is found by as_strided, unless the view is replayed.
// Replaying keeps it split. It applies to the views that are taken while this lives.
class ViewReplay {
 public:
  ViewReplay() { state_.set_view_replay_enabled(previous_ || state_.get_grad_mode()); }
  ~ViewReplay() { state_.set_view_replay_enabled(previous_); }
  ViewReplay(const ViewReplay&) = delete;
  ViewReplay& operator=(const ViewReplay&) = delete;

 private:
  c10::AutogradState& state_ = c10::AutogradState::get_tls_state();
  bool previous_ = state_.get_view_replay_enabled();
};

}  // namespace shardwright
