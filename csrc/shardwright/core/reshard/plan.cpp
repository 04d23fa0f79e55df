#include "shardwright/core/reshard/plan.h"

#include <array>

#include "shardwright/core/error.h"
#include "shardwright/core/layout/boxes.h"

namespace shardwright {
namespace {

// How to get from one list of pending reductions to another.
struct PendingChange {
  std::vector<Pending> resolved;
  std::vector<Pending> kept;
};

PendingChange compare_pending(const std::vector<Pending>& from, const std::vector<Pending>& to) {
  if (from == to) return {{}, from};
  if (from.size() == 1 && to.size() == 1 && from[0].reduce == to[0].reduce) {
    const std::optional<Parts> resolved = without(from[0].parts, to[0].parts);
    const std::optional<Parts> kept = resolved ? without(from[0].parts, *resolved) : std::nullopt;
    if (resolved && kept) return {{{from[0].reduce, *resolved}}, {{from[0].reduce, *kept}}};
  }
  // Different reductions do not commute, so none can wait while a later one runs.
  return {from, {}};
}

// Ranks need not talk along dimensions that keep their split.
Parts parts_that_change(const Layout& from, const Layout& to) {
  if (from.ragged() || to.ragged()) return from.split_parts();
  Parts parts;
  for (size_t dim = 0; dim < from.dims().size(); ++dim) {
    if (from.dims()[dim] == to.dims()[dim]) continue;
    for (const AxisPart& part : parts_of(from.dims()[dim])) parts.push_back(part);
  }
  return as_set(parts);
}

Step move_step(const LayoutRef& from, const LayoutRef& to, const Mesh& mesh) {
  if (contains_everywhere(*from, *to, mesh)) return {StepKind::kSlice, from, to, {}};
  if (includes(from->split_parts(), to->split_parts()) && contains_everywhere(*to, *from, mesh)) {
    if (const auto gathered = without(from->split_parts(), to->split_parts())) {
      return {StepKind::kAllGather, from, to, *gathered};
    }
  }
  return {StepKind::kExchange, from, to, parts_that_change(*from, *to)};
}

// `to` has the splits that are wanted in the end, and the reductions that stay pending.
LayoutRef add_reductions(ReshardPlan& plan, LayoutRef current, const LayoutRef& to,
                         const PendingChange& change, const Mesh& mesh) {
  for (auto next = change.resolved.begin(); next != change.resolved.end(); ++next) {
    if (next->parts.empty()) continue;
    std::vector<Pending> remaining(next + 1, change.resolved.end());
    const bool scatters = remaining.empty() && includes(to->split_parts(), next->parts) &&
                          contains_everywhere(*current, *to, mesh);
    remaining.insert(remaining.end(), change.kept.begin(), change.kept.end());
    const LayoutRef reduced = scatters ? to : current->with_pending(remaining);
    plan.push_back({scatters ? StepKind::kReduceScatter : StepKind::kAllReduce, current, reduced,
                    next->parts, next->reduce});
    current = reduced;
  }
  return current;
}

// The reduction that applies last is undone first.
void add_shares(ReshardPlan& plan, LayoutRef current, const LayoutRef& to) {
  if (current == to) return;
  for (auto next = to->pending().end(); next != to->pending().begin();) {
    --next;
    Parts parts = next->parts;
    if (to->pending().size() == 1 && !current->pending().empty()) {
      parts = without(parts, current->pending()[0].parts).value_or(parts);
    }
    const LayoutRef shared = to->with_pending({next, to->pending().end()});
    plan.push_back({StepKind::kMakePending, current, shared, parts, next->reduce});
    current = shared;
  }
}

void check_same_shape(const Layout& from, const Layout& to) {
  if (from.shape() != to.shape()) {
    fail("cannot put a tensor of shape ", bracketed(from.shape()), " into a layout of shape ",
         bracketed(to.shape()));
  }
}

}  // namespace

ReshardPlan plan_reshard(const LayoutRef& from, const LayoutRef& to, const Mesh& mesh) {
  if (from == to) return {};
  check_same_shape(*from, *to);
  const PendingChange change = compare_pending(from->pending(), to->pending());
  const LayoutRef moved = to->with_pending(change.kept);
  ReshardPlan plan;
  const LayoutRef reduced = add_reductions(plan, from, moved, change, mesh);
  if (reduced != moved) plan.push_back(move_step(reduced, moved, mesh));
  add_shares(plan, moved, to);
  return plan;
}

ReshardPlan plan_reshard(const LayoutRef& from, const Mesh& from_mesh, const LayoutRef& to,
                         const Mesh& to_mesh) {
  if (from_mesh.same_grid(to_mesh)) return plan_reshard(from, to, from_mesh);
  check_same_shape(*from, *to);
  const LayoutRef reduced = from->with_pending({});
  const LayoutRef moved = to->with_pending({});
  ReshardPlan plan = plan_reshard(from, reduced, from_mesh);
  plan.push_back({StepKind::kChangeMesh, reduced, moved, reduced->split_parts()});
  add_shares(plan, moved, to);
  return plan;
}

std::vector<int> suppliers_of(int receiver, const Step& step, const Mesh& from_mesh,
                              const Mesh& to_mesh) {
  const std::optional<int> target_index = to_mesh.index_of(receiver);
  if (!target_index) return {};
  // Outsiders spread over the replicas, so that no one of them does all the sending.
  const int index = from_mesh.index_of(receiver).value_or(*target_index % from_mesh.size());
  return from_mesh.ranks_along(step.parts, from_mesh.coordinate_at(index));
}

double estimate_seconds(const ReshardPlan& plan, int element_size, const Link& link) {
  double seconds = 0;
  for (const Step& step : plan) {
    if (!step.communicates()) continue;
    const double count = position_count(step.parts);
    const double from_others = (count - 1) / count;
    const auto held = static_cast<double>(step.from->largest_local_count());
    const auto wanted = static_cast<double>(step.to->largest_local_count());
    double elements = wanted * from_others;
    if (step.kind == StepKind::kAllReduce) elements = 2 * held * from_others;
    if (step.kind == StepKind::kReduceScatter) elements = held * from_others;
    if (step.kind == StepKind::kChangeMesh) elements = wanted;
    seconds += link.latency_seconds + elements * element_size / link.bytes_per_second;
  }
  return seconds;
}

const char* to_string(StepKind kind) {
  constexpr std::array kNames{"slice",      "make_pending", "all_reduce", "reduce_scatter",
                              "all_gather", "exchange",     "change_mesh"};
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace shardwright
