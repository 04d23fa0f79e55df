#pragma once

#include <mutex>
#include <set>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/sharding/negotiation.h"
#include "shardwright/runtime/sharding/site.h"

namespace shardwright {

// Sharded data parallel. It gathers each site's units just before they are needed, fetches the next
// site's meanwhile, and reduces a unit's gradient as soon as the backward pass has left it.
//
// After a plain `backward()` the gradients are complete when it returns. A step of several
// micro-batches runs from `begin_step` to `finish_step`, as with GradientReducer.
class ShardingEngine : public std::enable_shared_from_this<ShardingEngine> {
 public:
  // Parameters are sharded over `shard_part` of the mesh, and replicated over the rest of
  // `data_parts`. Gradients stay local for `accumulation_steps` backward passes or steps. Experts
  // are split along those parts already, and use only what is left of each.
  ShardingEngine(const DeviceMesh& mesh, const AxisPart& shard_part, const Parts& data_parts,
                 int64_t accumulation_steps);

  // Every rank adds the same units in the same order. The engine does not keep them alive.
  std::shared_ptr<Unit> add_unit(const std::vector<Unit::Member>& members,
                                 const UnitOptions& options);
  void bind_unit(const std::shared_ptr<Unit>& unit, const std::vector<at::Tensor>& leaves);

  // Around each call of a site's module.
  void enter(const std::shared_ptr<Site>& site);
  void leave(const std::shared_ptr<Site>& site, const std::vector<at::Tensor>& outputs);
  // Keeps a site gathered and in its module outside any call, or stops doing so.
  void hold(const std::shared_ptr<Site>& site, bool holds);

  std::vector<at::Tensor> foreign_leaves(const at::Tensor& loss) const;
  void begin_step(bool per_replica);
  // Call before any other collective among the replicas: one that is ahead must serve the others.
  void wait_for_replicas();
  // `scale` multiplies what has been added up so far, and is the same on all ranks.
  void before_last_backward(double scale);
  void finish_step();
  // Drops the step's gradients. With `tells_others`, the other ranks' steps fail too.
  void abandon_step(bool tells_others);

 private:
  struct Entry {
    std::weak_ptr<Unit> unit;
    size_t first_parameter = 0;
    // Gathered until the backward pass has used it, or until that pass ends.
    bool awaits_backward = false;
    bool is_pinned = false;
  };
  // The engine's buffers outlive any mode that the user has set.
  struct PlainMode {
    c10::InferenceMode normal_tensors{false};
    at::NoGradGuard no_grad;
    c10::impl::ExcludeDispatchKeyGuard no_transforms{
        c10::DispatchKeySet{c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                            c10::DispatchKey::FuncTorchDynamicLayerBackMode}};
    PurposeScope purpose{{"sharded parameters", {}, 0}};
  };
  using Units = std::set<size_t>;
  enum class Phase : uint8_t { kOutsideStep, kEarlyMicroBatches, kLastMicroBatch };

  template <typename Visit>
  void for_each_unit(const Visit& visit) const;
  void add_units_of(Units& units, const Site& site) const;
  Units units_in_use() const;
  bool may_reduce(const Unit& unit) const;

  // Releases what is not needed, and gathers what is. `ahead` is fetched without waiting.
  void arrange(const Units& ahead);
  void release_besides(const Units& kept);
  void swap_for(const Units& in_use);
  void finish_reductions();
  GatherRequests negotiate(GatherRequests requests);
  // Serves the others until all have arrived somewhere.
  GatherRequests serve(Arrival arrival);
  void meet(Arrival arrival);
  [[noreturn]] void fail_to_reconcile(Arrival arrival, const Group& group);

  void enter_backward(const std::shared_ptr<Pass>& pass, const Span& span);
  void begin_backward();
  void finish_backward();
  void conclude(Arrival arrival);
  void update_guard();

  const DeviceMesh& mesh_;
  Parts data_parts_;
  int64_t accumulation_steps_;
  const Group& shard_control_;
  const Group& data_control_;
  // The units own it, so that its spare memory goes with the last of them.
  std::weak_ptr<BufferPool> pool_;
  std::recursive_mutex mutex_;
  std::vector<Entry> entries_;
  std::map<const Unit*, size_t> index_of_;
  size_t parameter_count_ = 0;
  Units gathered_;
  Units fetched_ahead_;
  Units swapped_;
  Units reducing_;
  // Those that have had a gradient since their last reduction.
  Units with_gradient_;

  std::shared_ptr<Pass> pass_;
  std::shared_ptr<LivingPasses> passes_with_graphs_ = std::make_shared<LivingPasses>();
  std::vector<Span*> calls_;
  const Span* last_ended_ = nullptr;
  std::weak_ptr<Site> last_entered_;
  std::vector<std::shared_ptr<Site>> held_;

  bool is_in_backward_ = false;
  bool builds_graph_ = false;
  // It keeps `backward_span_` alive.
  std::shared_ptr<Pass> backward_pass_;
  const Span* backward_span_ = nullptr;

  Phase phase_ = Phase::kOutsideStep;
  bool has_concluded_ = false;
  int64_t passes_ = 0;
  // Those with a graph, since the last backward pass. Only its last bits matter.
  uint8_t forward_passes_ = 0;
  std::optional<ShardedCompute> guard_;
};

template <typename Visit>
void ShardingEngine::for_each_unit(const Visit& visit) const {
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (const std::shared_ptr<Unit> unit = entries_[index].unit.lock()) visit(index, *unit);
  }
}

}  // namespace shardwright
