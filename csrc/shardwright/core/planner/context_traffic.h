#pragma once

#include <map>

#include "shardwright/core/context/split.h"
#include "shardwright/core/graph/usage.h"
#include "shardwright/core/reshard/step.h"

// The collectives that a capture's marks of exchanges under cp stand for.

namespace shardwright {

struct ContextMessage {
  StepKind kind = StepKind::kAllToAll;
  Parts parts;
  bool is_forward = true;
  // The larger of a rank's input and output, for the captured batch.
  int64_t element_count = 0;
};

// Returns the dimension of tokens, if the node marks an exchange of them.
std::optional<int64_t> exchanged_dim(const Graph::Node& node);

// Returns how many earlier tokens an attention sees, if its ranks fetch only those keys.
std::optional<int64_t> narrow_window_of(const Usage& usage, int node);

// It prices the rank at `position` among those of cp, or else the busiest one.
class ContextTraffic {
 public:
  ContextTraffic(const ContextSplit& split, std::optional<int> position);

  // `shape` is that of the operand's shard under tp alone.
  std::vector<ContextMessage> messages_of(const Graph::Node& node, const Shape& shape) const;
  // The tokens that the rank sends or receives when all fetch their edges, whichever are more.
  int64_t edge_tokens(int64_t length, int64_t reach) const;

 private:
  const std::vector<ContextMessage>& messages_between(const LayoutRef& from,
                                                      const LayoutRef& to) const;

  ContextSplit split_;
  std::optional<int> position_;
  Mesh mesh_;
  mutable std::map<std::pair<LayoutRef, LayoutRef>, std::vector<ContextMessage>> moves_;
};

}  // namespace shardwright
