// A plan resolves pending reductions in their order, moves the elements, and makes new shares.

#include "shardwright/core/reshard/plan.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "shardwright/core/error.h"
#include "shardwright/core/layout/footprint.h"
#include "shardwright/core/reshard/cost.h"
#include "shardwright/core/reshard/waypoints.h"

namespace shardwright {
namespace {

// Different reductions do not commute, so only those that apply last in both lists can stay
// pending.
std::vector<Pending> common_ending(const std::vector<Pending>& from,
                                   const std::vector<Pending>& to) {
  std::vector<Pending> kept;
  for (auto source = from.rbegin(), target = to.rbegin();
       source != from.rend() && target != to.rend() && source->reduce == target->reduce;
       ++source, ++target) {
    const std::optional<Parts> common = shared(source->parts, target->parts);
    if (common && !common->empty()) kept.insert(kept.begin(), {source->reduce, *common});
    if (*source != *target) break;
  }
  return kept;
}

// The reductions of `all` that come before its ending `kept`.
std::vector<Pending> before_ending(std::vector<Pending> all, const std::vector<Pending>& kept) {
  if (kept.empty()) return all;
  all.resize(all.size() - kept.size() + 1);
  all.back().parts = without(all.back().parts, kept[0].parts).value_or(Parts{});
  if (all.back().parts.empty()) all.pop_back();
  return all;
}

std::vector<Pending> followed_by(std::vector<Pending> first, const std::vector<Pending>& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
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

// An earlier candidate wins a tie, whatever rounding does to the sums.
void keep_cheaper(ReshardPlan& best, ReshardPlan other) {
  constexpr double kMargin = 1 - 1e-9;
  if (estimate_seconds(other) < kMargin * estimate_seconds(best)) best = std::move(other);
}

ReshardPlan joined(ReshardPlan first, ReshardPlan rest) {
  std::ranges::move(rest, std::back_inserter(first));
  return first;
}

class Planner {
 public:
  Planner(const Layout& from, const Mesh& from_mesh, LayoutRef to, const Mesh& to_mesh,
          const Network& network)
      : from_mesh_(from_mesh),
        to_mesh_(from_mesh.same_grid(to_mesh) ? from_mesh : to_mesh),
        network_(network),
        to_(std::move(to)),
        kept_(changes_mesh() ? std::vector<Pending>{}
                             : common_ending(from.pending(), to_->pending())),
        added_(before_ending(to_->pending(), kept_)),
        moved_(to_->with_pending(kept_)) {}

  ReshardPlan plan_from(const LayoutRef& current) const {
    const std::vector<Pending> resolved = before_ending(current->pending(), kept_);
    if (resolved.empty()) return finish(current);
    const Pending& first = resolved[0];
    LayoutRef toward = current;
    if (!changes_mesh()) {
      const Parts allowed =
          united(from_mesh_.parts_besides(current->used_parts()), first.parts).value_or(Parts{});
      toward = split_toward(*current, *to_, allowed, from_mesh_);
    }
    const bool arrives =
        !changes_mesh() && toward->dims() == to_->dims() && toward->ragged() == to_->ragged();
    // Where the elements must move anyway, each need only be reduced on one rank.
    const LayoutRef spread = arrives ? nullptr : spread_over(*current, first.parts);
    if (!spread) return reduce_into(current, resolved, *toward);
    ReshardPlan best = reduce_into(current, resolved, *spread);
    // An all-reduce on the way would hold a second copy of the source while the rest is done.
    if (includes(toward->split_parts(), first.parts)) {
      keep_cheaper(best, reduce_into(current, resolved, *toward));
    }
    return best;
  }

 private:
  bool changes_mesh() const { return &from_mesh_ != &to_mesh_; }

  Step on_source(StepKind kind, LayoutRef from, LayoutRef to, Parts parts = {},
                 ReduceOp reduce = ReduceOp::kSum) const {
    return priced(
        {kind, std::move(from), std::move(to), &from_mesh_, &from_mesh_, std::move(parts), reduce},
        network_);
  }

  // Resolves the first reduction while the shards shrink to those of `splits`, and plans the rest.
  ReshardPlan reduce_into(LayoutRef current, std::vector<Pending> resolved,
                          const Layout& splits) const {
    const Pending first = resolved[0];
    const std::optional<Parts> scattered = shared(first.parts, splits.split_parts());
    const std::optional<Parts> rest = without(first.parts, splits.split_parts());
    ReshardPlan plan;
    if (scattered && rest) {
      resolved[0].parts = *rest;
      const LayoutRef smaller = splits.with_pending(followed_by(resolved, kept_));
      if (smaller != current) {
        plan.push_back(on_source(scattered->empty() ? StepKind::kSlice : StepKind::kReduceScatter,
                                 current, smaller, *scattered, first.reduce));
      }
      current = smaller;
    }
    if (const Parts parts = std::exchange(resolved[0].parts, {}); !parts.empty()) {
      const LayoutRef reduced = current->with_pending(followed_by(resolved, kept_));
      plan.push_back(on_source(StepKind::kAllReduce, current, reduced, parts, first.reduce));
      current = reduced;
    }
    return joined(std::move(plan), plan_from(current));
  }

  // The parts to gather over, if ranks only have to put their shards together.
  static std::optional<Parts> gathered_parts(const Layout& from, const Layout& to,
                                             const Mesh& mesh) {
    if (!includes(from.split_parts(), to.split_parts()) || !contains_everywhere(to, from, mesh)) {
      return std::nullopt;
    }
    return without(from.split_parts(), to.split_parts());
  }

  bool has_what_it_needs(const Layout& from, const Layout& to) const {
    if (!changes_mesh()) return contains_everywhere(from, to, from_mesh_);
    for (int index = 0; index < to_mesh_.size(); ++index) {
      const Footprint wanted = footprint_of(to, to_mesh_.coordinate_at(index));
      const std::optional<Coordinate> source = from_mesh_.coordinate_of(to_mesh_.ranks()[index]);
      if ((source ? common_count(footprint_of(from, *source), wanted) : 0) != wanted.count)
        return false;
    }
    return true;
  }

  ReshardPlan move_in_one_step(const LayoutRef& from, const LayoutRef& to) const {
    if (from == to && !changes_mesh()) return {};
    Step step{StepKind::kSlice, from, to, &from_mesh_, &to_mesh_};
    if (has_what_it_needs(*from, *to)) return {step};
    step.kind = StepKind::kExchange;
    if (changes_mesh()) return {priced(step, network_)};
    if (const auto gathered = gathered_parts(*from, *to, from_mesh_)) {
      return {on_source(StepKind::kAllGather, from, to, *gathered)};
    }
    step.parts = parts_that_change(*from, *to);
    ReshardPlan best{priced(step, network_)};
    // Where the target is split and the source is not, few of the source's replicas would send.
    step.senders = without(to->split_parts(), from->split_parts()).value_or(Parts{});
    if (const auto all = united(step.parts, step.senders); all && !step.senders.empty()) {
      step.parts = *all;
      keep_cheaper(best, {priced(step, network_)});
    }
    return best;
  }

  ReshardPlan gather_and_slice(const LayoutRef& from) const {
    std::vector<DimLayout> dims = from->dims();
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      if (from->ragged() || moved_->ragged() || dims[dim] != moved_->dims()[dim])
        dims[dim] = {whole_factor(from->shape()[dim])};
    }
    const LayoutRef gathered = Layout::make(std::move(dims), kept_);
    return joined(move_in_one_step(from, gathered), move_in_one_step(gathered, moved_));
  }

  ReshardPlan move(const LayoutRef& from) const {
    ReshardPlan best = move_in_one_step(from, moved_);
    if (best.empty() || !best[0].communicates() || best[0].kind == StepKind::kAllGather)
      return best;
    if (!network_.has_all_to_all && best[0].kind != StepKind::kPermute && !changes_mesh())
      return gather_and_slice(from);
    // Replicas of the target can fetch a piece each, and then share. On one mesh, ranks must not
    // talk along an axis that neither layout names: its slices may be running different programs.
    const Parts replicas =
        changes_mesh() ? to_mesh_.parts_besides(moved_->split_parts())
                       : without(from->split_parts(), moved_->split_parts()).value_or(Parts{});
    if (LayoutRef spread = spread_over(*moved_, replicas)) {
      spread = spread->with_pending(kept_);
      const Step gather =
          priced({StepKind::kAllGather, spread, moved_, &to_mesh_, &to_mesh_, replicas}, network_);
      if (gather.cost.seconds() < estimate_seconds(best)) {
        keep_cheaper(best, joined(move_in_one_step(from, spread), {gather}));
      }
    }
    return best;
  }

  // A shard with neutral elements around it is a share already, so that takes no gather.
  std::optional<Step> pad_to_share(const LayoutRef& from) const {
    if (changes_mesh() || added_.size() != 1 || !has_neutral_share(added_[0].reduce))
      return std::nullopt;
    const std::optional<Parts> gathered = gathered_parts(*from, *moved_, from_mesh_);
    if (!gathered || !includes(added_[0].parts, *gathered)) return std::nullopt;
    const std::optional<Parts> replicas = without(added_[0].parts, *gathered);
    if (!replicas) return std::nullopt;
    return on_source(StepKind::kMakePending, from, to_, *replicas, added_[0].reduce);
  }

  ReshardPlan finish(const LayoutRef& from) const {
    if (const auto padded = pad_to_share(from)) return {*padded};
    ReshardPlan plan = move(from);
    // The reduction that applies last is undone first.
    LayoutRef current = moved_;
    for (const Pending& next : std::views::reverse(added_)) {
      const LayoutRef shares = current->with_pending(followed_by({next}, current->pending()));
      plan.push_back(
          {StepKind::kMakePending, current, shares, &to_mesh_, &to_mesh_, next.parts, next.reduce});
      current = shares;
    }
    return plan;
  }

  const Mesh& from_mesh_;
  const Mesh& to_mesh_;
  const Network& network_;
  LayoutRef to_;
  // The reductions that stay pending, and those that become so.
  std::vector<Pending> kept_;
  std::vector<Pending> added_;
  // The target before its new shares are made.
  LayoutRef moved_;
};

}  // namespace

ReshardPlan plan_reshard(const LayoutRef& from, const LayoutRef& to, const Mesh& mesh,
                         const Network& network) {
  return plan_reshard(from, mesh, to, mesh, network);
}

ReshardPlan plan_reshard(const LayoutRef& from, const Mesh& from_mesh, const LayoutRef& to,
                         const Mesh& to_mesh, const Network& network) {
  if (from == to && from_mesh.same_grid(to_mesh)) return {};
  if (from->shape() != to->shape()) {
    fail("cannot put a tensor of shape ", bracketed(from->shape()), " into a layout of shape ",
         bracketed(to->shape()));
  }
  return Planner(*from, from_mesh, to, to_mesh, network).plan_from(from);
}

double estimate_seconds(const ReshardPlan& plan, int element_size) {
  double seconds = 0;
  for (const Step& step : plan) seconds += step.cost.seconds(element_size);
  return seconds;
}

}  // namespace shardwright
