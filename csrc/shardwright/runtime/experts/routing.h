#pragma once

#include "shardwright/runtime/comm/group.h"

namespace shardwright {

// The ranks among which a layer's experts are dealt out.
struct ExpertOwners {
  // Null if this rank has them all.
  const Group* group = nullptr;
  // By position: the rank, and where its experts begin. The last bound is their number.
  std::vector<int> ranks;
  Shape bounds;
  int own = 0;
};

// Takes a copy of each token to each expert that it has chosen, and brings the results back. No
// token is dropped, so every size depends on the choices.
class Routing {
 public:
  // `choices` are (tokens, experts of each). All owners must call this together, for the layer of
  // the same `name`.
  Routing(const at::Tensor& choices, ExpertOwners owners, const std::string& name);

  // How many of this rank's tokens have chosen each expert.
  const at::Tensor& sent_counts() const { return sent_counts_; }
  // How many tokens come to each of this rank's experts.
  const Shape& own_counts() const { return own_counts_; }

  // Sends tokens to their experts, and returns the rows for this rank's, in the experts' order.
  at::Tensor dispatch(const at::Tensor& tokens) const;
  // Brings back rows in that order, and sums each token's by its `weights`. Both are
  // differentiable.
  at::Tensor combine(const at::Tensor& rows, const at::Tensor& weights) const;

 private:
  at::Tensor counts_of_all(const std::string& name) const;

  ExpertOwners owners_;
  int64_t choice_count_;
  // The choices in the order of their experts.
  at::Tensor order_;
  at::Tensor sent_counts_;
  Shape own_counts_;
  // Rows by position.
  Shape sent_;
  Shape received_;
  // What arrives is in the order of its senders. This puts it in that of its experts.
  at::Tensor by_expert_;
};

}  // namespace shardwright
