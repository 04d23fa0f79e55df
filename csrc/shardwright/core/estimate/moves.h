#pragma once

#include <map>

#include "shardwright/core/estimate/operator_work.h"
#include "shardwright/core/reshard/plan.h"

namespace shardwright {

// Lists the collectives that the reshard planner would run. Each pair of layouts is planned once.
class Moves {
 public:
  Moves(const Shards& shards, Mesh mesh, Network network)
      : shards_(shards), mesh_(std::move(mesh)), network_(std::move(network)) {}
  Moves(const Moves&) = delete;
  Moves& operator=(const Moves&) = delete;

  const Mesh& mesh() const { return mesh_; }
  const Network& network() const { return network_; }

  // For `value`, or for its gradient.
  void add(std::vector<Collective>& collectives, int value, const LayoutRef& from,
           const LayoutRef& to, Work pass);

 private:
  const Shards& shards_;
  Mesh mesh_;
  Network network_;
  std::map<std::pair<LayoutRef, LayoutRef>, ReshardPlan> plans_;
};

// Returns the ranks of a step's collective, and the elements that `rank` records for it.
std::pair<std::vector<int>, int64_t> recorded_size(const Step& step, int rank);

inline Parts both_parts(const Parts& first, const Parts& second) {
  return united(first, second).value_or(first);
}

// `layout` with nothing pending but a sum over those of `parts` that it does not split.
LayoutRef summed_over(const Layout& layout, const Parts& parts);

}  // namespace shardwright
