#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "shardwright/runtime/sharding/unit.h"

namespace shardwright {

// A module that needs some units gathered while it runs, forward or backward.
struct Site {
  std::vector<std::shared_ptr<Unit>> units;
  // Unset, it does unless it is the outermost.
  std::optional<bool> reshards_after_forward;
  // Which site was entered after this one last time, and so is worth fetching ahead.
  std::weak_ptr<Site> successor;
};

// One call of a site. Autograd numbers its nodes as it makes them, so those of the call are a
// range.
struct Span {
  std::shared_ptr<Site> site;
  const Span* parent = nullptr;
  uint64_t thread = 0;
  uint64_t first_node = 0;
  uint64_t end_node = UINT64_MAX;
  // The call that ended last before this one began. The backward pass goes there next.
  const Span* previous = nullptr;
  // The last call within this one, where its backward pass begins.
  const Span* last_child = nullptr;
};

// The calls within one outermost call, in the order in which they began. The autograd graph owns
// it.
struct Pass {
  std::deque<Span> spans;
  std::vector<int> hooked_tasks;
};

// The passes whose graphs are alive. One backward pass may run through several of them, and may
// reach an earlier one through what that has only stored, such as a cache of keys and values.
class LivingPasses : public std::enable_shared_from_this<LivingPasses> {
 public:
  using EnterSpan = std::function<void(const std::shared_ptr<Pass>&, const Span&)>;

  // Has `enter(span)` called before the backward pass runs any node of any span, starting with the
  // nodes of `outputs`. Hooks on outputs alone would miss a loss that a module only stores. Returns
  // whether any output has a node.
  bool hook_backward(const std::shared_ptr<Pass>& pass, const Span& span,
                     const std::vector<at::Tensor>& outputs, const EnterSpan& enter);

 private:
  void add(const std::shared_ptr<Pass>& pass);
  // Returns the last pass that began on the node's thread before the node was made.
  std::shared_ptr<Pass> pass_before(const torch::autograd::Node& node) const;
  void hook_every_node(Pass& reached, const EnterSpan& enter);

  std::mutex mutex_;
  // By thread and first node.
  std::map<std::pair<uint64_t, uint64_t>, std::weak_ptr<Pass>> by_start_;
  size_t size_after_sweep_ = 0;
};

}  // namespace shardwright
