#include "shardwright/core/estimate/moves.h"

namespace shardwright {

void Moves::add(std::vector<Collective>& collectives, int value, const LayoutRef& from,
                const LayoutRef& to, Work pass) {
  if (from == to) return;
  const auto [entry, is_new] = plans_.try_emplace({from, to});
  if (is_new) entry->second = plan_reshard(from, to, mesh_, network_);
  for (const Step& step : entry->second) {
    if (!step.communicates()) continue;
    const Layout& larger = step.kind == StepKind::kAllGather ? *step.to : *step.from;
    collectives.push_back({step.kind, pass, step.parts, shards_.bytes(value, larger)});
  }
}

LayoutRef summed_over(const Layout& layout, const Parts& parts) {
  return layout.with_pending(
      {{ReduceOp::kSum, without(parts, layout.split_parts()).value_or(Parts{})}});
}

}  // namespace shardwright
