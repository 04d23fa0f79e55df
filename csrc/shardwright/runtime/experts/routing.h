#pragma once

#include "shardwright/runtime/experts/row_moves.h"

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
//
// Many tokens travel in rounds, each for some of every owner's experts. An owner with fewer experts
// than rounds gets some of each expert's tokens in every round.
class Routing {
 public:
  // Gives the results for a round's rows, of which `counts` go to each of its experts in order.
  using Experts =
      std::function<at::Tensor(size_t round, const at::Tensor& rows, const Shape& counts)>;

  // `choices` are (tokens, experts of each). All owners must call this together, for the layer of
  // the same `name`.
  Routing(const at::Tensor& choices, ExpertOwners owners, const std::string& name,
          int64_t token_bytes);

  const ExpertOwners& owners() const { return owners_; }
  // How many of this rank's tokens have chosen each expert.
  const at::Tensor& sent_counts() const { return sent_counts_; }
  // Gives each round its part of a tensor that has an entry for each of this rank's experts.
  std::vector<at::Tensor> by_round(const at::Tensor& own) const;

  // Has the experts work on the tokens, and sums each token's results by its `weights`. It is
  // differentiable.
  at::Tensor run(const at::Tensor& tokens, const at::Tensor& weights, const Experts& experts) const;

 private:
  struct Round {
    RowExchange exchange;
    // The rows for each of this rank's experts in the round.
    Shape counts;
    // What arrives is in the order of its senders. This puts it in that of its experts.
    at::Tensor by_expert;
  };

  at::Tensor counts_of_all(const at::Tensor& own, const std::string& name) const;
  void plan_rounds(const at::Tensor& counts, int round_count);
  at::Tensor run_rounds(const at::Tensor& rows, const Experts& experts) const;

  ExpertOwners owners_;
  // The choices in the order of their rounds, and then of their experts.
  at::Tensor order_;
  at::Tensor sent_counts_;
  std::vector<Round> rounds_;
};

}  // namespace shardwright
