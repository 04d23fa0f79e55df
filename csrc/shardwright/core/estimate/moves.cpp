#include "shardwright/core/estimate/moves.h"

#include "shardwright/core/reshard/routes.h"

namespace shardwright {

void Moves::add(std::vector<Collective>& collectives, int value, const LayoutRef& from,
                const LayoutRef& to, Work pass) {
  if (from == to) return;
  const auto [entry, is_new] = plans_.try_emplace({from, to});
  if (is_new) entry->second = plan_reshard(from, to, mesh_, network_);
  for (const Step& step : entry->second) {
    if (!step.communicates()) continue;
    const Layout& larger = step.kind == StepKind::kAllGather ? *step.to : *step.from;
    Amount bytes = shards_.bytes(value, larger);
    if (const std::optional<Coordinate>& own = shards_.coordinate()) {
      const int64_t count = recorded_size(step, mesh_.ranks_along({}, *own)[0]).second;
      const int size = shards_.usage().graph.values[value].type.element_size;
      bytes = shards_.scaled(value, static_cast<double>(count * size));
    }
    // A loss is made from samples, but does not grow with them.
    if (larger.shape().empty()) bytes = {bytes.at(shards_.usage().row_count), 0};
    collectives.push_back({step.kind, pass, step.parts, bytes, value});
  }
}

std::pair<std::vector<int>, int64_t> recorded_size(const Step& step, int rank) {
  const RankRoutes routes = Routes(step).of(rank, false);
  const auto total = [](const std::vector<Transfer>& transfers) {
    int64_t count = 0;
    for (const Transfer& transfer : transfers) count += transfer.count;
    return count;
  };
  const std::optional<Coordinate> own = step.from_mesh->coordinate_of(rank);
  const int64_t held = own ? element_count(step.from->local_shape(*own)) : 0;
  if (step.reduces()) return {routes.members, held};
  if (step.kind == StepKind::kAllGather) return {routes.members, held + total(routes.received)};
  return {routes.members, std::max(total(routes.sent), total(routes.received))};
}

LayoutRef summed_over(const Layout& layout, const Parts& parts) {
  return layout.with_pending(
      {{ReduceOp::kSum, without(parts, layout.split_parts()).value_or(Parts{})}});
}

}  // namespace shardwright
