// Agreeing with the other ranks on each gather and reduction, where no program lists them.

#include "shardwright/runtime/comm/status_board.h"
#include "shardwright/runtime/sharding/engine.h"

namespace shardwright {
namespace {

const char* describe_arrival(Arrival arrival) {
  if (arrival == Arrival::kAfterForward) return "at the end of a forward pass";
  return arrival == Arrival::kInStep ? "in forward_backward" : "at the end of a backward pass";
}

}  // namespace

bool ShardingEngine::may_reduce_now(int index, const Unit& unit) const {
  if (!unit.is_shared() || !unit.has_whole_gradient()) return false;
  if (phase_ == Phase::kOutsideStep) return delivers(unit);
  // A split pass reduces each unit once, with its products' share.
  if (running_ != nullptr && running_->action.work == Work::kInputGradient) return false;
  const UnitPolicy::Reduction reduction = policies_.at(index).reduction;
  return reduction == UnitPolicy::Reduction::kEachMicroBatch ||
         (reduction == UnitPolicy::Reduction::kOnce && phase_ == Phase::kLastMicroBatch);
}

void ShardingEngine::request(const Units& in_use, const Units& ahead) {
  Units wanted = in_use;
  wanted.insert(ahead.begin(), ahead.end());
  fetched_ahead_ = ahead;
  release_besides(wanted);
  GatherRequests requests(entries_.size(), Arrival::kWorking);
  for (const int index : wanted) {
    const std::shared_ptr<Unit> unit = unit_at(index);
    gathered_.insert(index);
    if (!unit->needs_gather()) continue;
    if (!unit->is_shared()) {
      unit->start_gather();
      continue;
    }
    requests.add(
        index, in_use.contains(index) ? GatherRequests::kGatherNow : GatherRequests::kGatherAhead);
  }
  bool reduces = false;
  for (const int index : with_gradient_) {
    const std::shared_ptr<Unit> unit = entries_[index].unit.lock();
    if (!unit || !may_reduce_now(index, *unit)) continue;
    if (in_use.contains(index) && backward_span_ != nullptr) continue;
    requests.add(index, GatherRequests::kReduce);
    reduces = true;
  }
  // The last reduction has had a whole site's time, and its buffers serve the next.
  if (reduces) finish_reductions();
  // Even with no request: what a rank lacks depends on its past, and ranks that make the same calls
  // must make the same rounds, or they would miss each other in the model's own collectives.
  negotiate(std::move(requests));
}

GatherRequests ShardingEngine::negotiate(GatherRequests requests) {
  using Kind = GatherRequests::Kind;
  requests.join_with(*mesh_.communicator(), shard_ranks_);
  // What a rank is waiting for goes out before what it only fetches ahead.
  for (const Kind kind : {Kind::kGatherNow, Kind::kGatherAhead, Kind::kReduce}) {
    for (int index = 0; index < std::ssize(entries_); ++index) {
      if (!requests.has(index, kind) ||
          (kind == Kind::kGatherAhead && requests.has(index, Kind::kGatherNow)))
        continue;
      kind == Kind::kReduce ? start_reduce(index) : start_gather(index);
    }
  }
  return requests;
}

void ShardingEngine::meet(Arrival arrival) {
  const Units own = gathered_;
  while (true) {
    const GatherRequests joined = negotiate({entries_.size(), arrival});
    if (joined.is_only(arrival)) return;
    if (!joined.includes(Arrival::kWorking)) fail_to_reconcile(arrival, shard_ranks_);
    release_besides(own);
    finish_reductions();
  }
}

void ShardingEngine::fail_to_reconcile(Arrival arrival, const std::vector<int>& ranks) {
  const Outcome places = agree(*mesh_.communicator(), ranks,
                               {.gathered = {describe_arrival(arrival)}}, "the ranks' places");
  TORCH_CHECK(false,
              "the ranks that share these parameters have taken paths that cannot be reconciled. "
              "Each may use any modules, but all must make the same calls of the whole model and "
              "of backward:",
              list_by_rank(ranks, places.gathered));
}

}  // namespace shardwright
