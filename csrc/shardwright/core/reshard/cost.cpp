#include "shardwright/core/reshard/cost.h"

#include <algorithm>

#include "shardwright/core/reshard/routes.h"

namespace shardwright {
namespace {

Cost cost_of(const std::vector<Transfer>& transfers, int rank, const Network& network) {
  std::vector<double> elements(network.levels.size());
  for (const Transfer& transfer : transfers)
    elements[network.level_between(rank, transfer.peer)] += static_cast<double>(transfer.count);
  return message_cost(elements, static_cast<int>(transfers.size()), network);
}

// A backend's all-gather or reduce-scatter of `total` elements.
Cost collective_cost(const Step& step, int64_t total, const Network& network) {
  const Mesh& mesh = *step.from_mesh;
  const Cost each =
      gather_cost(reach_of(mesh.ranks_along(step.parts, mesh.coordinate_at(0)), network), network);
  return {each.latency_seconds, each.transfer_seconds * static_cast<double>(total)};
}

int rank_with_most(const Layout& layout, const Mesh& mesh) {
  if (is_even(layout)) return mesh.ranks()[mesh.size() / 2];
  std::pair<int64_t, int> most{0, mesh.ranks()[0]};
  for (int index = 0; index < mesh.size(); ++index) {
    most = std::max(most,
                    {layout.ragged_range(mesh.coordinate_at(index)).size(), mesh.ranks()[index]});
  }
  return most.second;
}

std::vector<int> ranks_to_price(const Step& step) {
  const Mesh& from = *step.from_mesh;
  const Mesh& to = *step.to_mesh;
  std::vector<int> ranks;
  if (std::max(from.size(), to.size()) <= kMostRanksPricedExactly) {
    ranks = from.ranks();
    ranks.insert(ranks.end(), to.ranks().begin(), to.ranks().end());
  } else {
    ranks = {from.ranks().front(), to.ranks().back(), rank_with_most(*step.from, from),
             rank_with_most(*step.to, to)};
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

void price_messages(Step& step, const Network& network) {
  Routes routes(step);
  // A step that the priced ranks sit out is still not free.
  step.cost = {network.levels[0].link.latency_seconds, 0};
  bool is_dense = true;
  bool is_pairwise = true;
  for (const int rank : ranks_to_price(step)) {
    const RankRoutes own = routes.of(rank, false);
    for (const auto* transfers : {&own.sent, &own.received}) {
      const Cost cost = cost_of(*transfers, rank, network);
      if (cost.seconds() > step.cost.seconds()) step.cost = cost;
      is_dense = is_dense && transfers->size() + 1 == own.members.size();
      is_pairwise = is_pairwise && transfers->size() <= 1;
    }
  }
  if (step.kind != StepKind::kExchange || !(is_dense || is_pairwise)) return;
  step.kind = is_dense ? StepKind::kAllToAll : StepKind::kPermute;
}

}  // namespace

bool is_even(const Layout& layout) {
  return layout.largest_local_count() * position_count(layout.split_parts()) ==
         element_count(layout.shape());
}

Step priced(Step step, const Network& network) {
  if (step.kind == StepKind::kAllReduce) {
    step.cost = collective_cost(step, 2 * step.from->largest_local_count(), network);
  } else if (step.kind == StepKind::kReduceScatter) {
    step.cost =
        collective_cost(step, position_count(step.parts) * step.to->largest_local_count(), network);
  } else if (step.kind == StepKind::kAllGather && is_even(*step.from)) {
    step.cost = collective_cost(step, step.to->largest_local_count(), network);
  } else if (step.communicates()) {
    price_messages(step, network);
  }
  return step;
}

}  // namespace shardwright
