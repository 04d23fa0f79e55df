#pragma once

#include "shardwright/core/context/split.h"
#include "shardwright/core/layout/dim_layout.h"
#include "shardwright/runtime/comm/device_mesh.h"

namespace shardwright {

// A tensor that is on its way. Calling this waits for it.
using Arriving = std::function<at::Tensor()>;

// Moves tensors between how the ranks of cp hold them outside attention, a run of tokens with all
// heads, and how they do inside. Both are (tokens, rows, heads, features), so that what comes from
// one rank lands in one piece.
class Regrouping {
 public:
  // `tokens` is how they are split outside. Without `is_zigzag`, a place on the ring has the tokens
  // that its ranks hold anyway.
  Regrouping(const DeviceMesh& mesh, const Factor& tokens, bool is_zigzag);
  // Each rank keeps all heads of its own tokens, and gets up to `reach` tokens before them.
  static Regrouping with_edges(const DeviceMesh& mesh, const Factor& tokens, int64_t reach);

  // By place on the ring.
  const std::vector<std::vector<Range>>& runs() const { return runs_; }
  int64_t token_count(int place) const;

  // Starts to move a tensor into attention. `heads` are by way.
  Arriving start_in(const at::Tensor& outside, const std::vector<Range>& heads) const;
  // Starts to move a tensor back. It adds to `outside`, because several ways may have the same
  // head.
  Wait start_out(const at::Tensor& inside, const std::vector<Range>& heads,
                 const at::Tensor& outside) const;

 private:
  // The tokens that one position holds outside and another inside: where they are outside, and
  // where inside, where they follow each other.
  struct Shared {
    std::vector<Range> outside;
    Range inside;
  };
  Shared shared_by(int holder, int attender) const;
  Wait start_exchange(const std::vector<Message>& sent, const std::vector<Message>& received,
                      const at::Tensor& inside) const;

  const Group& group_;
  ContextSplit split_;
  // By position.
  std::vector<int> ranks_;
  int own_;
  Shape bounds_;
  std::vector<std::vector<Range>> runs_;
  std::optional<int64_t> reach_;
};

}  // namespace shardwright
