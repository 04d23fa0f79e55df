#pragma once

#include <mutex>
#include <ranges>
#include <set>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/parallel/gradient_sync.h"
#include "shardwright/runtime/sharding/gather_requests.h"
#include "shardwright/runtime/sharding/site.h"

namespace shardwright {

// Runs sharded data parallel. It gathers each site's units just before they are needed, fetches the
// next site's meanwhile, and reduces a unit's gradient as soon as the backward pass has left it.
//
// In a step whose program lists the gathers and the reductions, it makes those. Anywhere else, the
// ranks negotiate each one.
class ShardingEngine final : public GradientSync,
                             public std::enable_shared_from_this<ShardingEngine> {
 public:
  // Parameters are sharded over `shard_part` of the mesh, and replicated over the rest of
  // `data_parts`. Gradients stay local for `accumulation_steps` backward passes or steps. Experts
  // are split along those parts already, and use only what is left of each.
  ShardingEngine(const DeviceMesh& mesh, const AxisPart& shard_part, const Parts& data_parts,
                 int64_t accumulation_steps);

  // Adds a unit, without keeping it alive. Every rank adds the same units in the same order.
  std::shared_ptr<Unit> add_unit(const std::vector<Unit::Member>& members,
                                 const UnitOptions& options);
  void bind_unit(const std::shared_ptr<Unit>& unit, const std::vector<at::Tensor>& leaves);

  // Begin and end each call of a site's module.
  void enter(const std::shared_ptr<Site>& site);
  void leave(const std::shared_ptr<Site>& site, const std::vector<at::Tensor>& outputs);
  // Keeps a site gathered and in its module outside any call, or stops doing so.
  void hold(const std::shared_ptr<Site>& site, bool holds);
  // Reduces the gradients that are no longer held back, as the end of a backward pass does.
  void finish_plain_backward();
  // Recovers from a pass that has raised, and drops what these units have not yet delivered.
  void forget_iteration(const std::vector<std::shared_ptr<Unit>>& units);

  std::vector<at::Tensor> foreign_leaves(const at::Tensor& loss) const override;
  Flags opening_flags() override;
  void begin_step(const Step& step, StepOutline& outline) override;
  void begin_pass(const Instruction& instruction) override;
  PassPath end_pass() override;
  void run_rest_of(const Instruction& instruction) override;
  void stop_following() override;
  void wait_for_replicas() override;
  void scale_gradients(const at::Tensor& factor) override;
  void before_last_backward() override;
  std::vector<at::Tensor> parameters_with_gradients() const override;
  Flags closing_flags(bool has_stopped) override;
  void finish_step(const Flags& joined) override;
  void abandon_step(bool is_job_alive) override;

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
  using Units = std::set<int>;
  enum class Phase : uint8_t { kOutsideStep, kEarlyMicroBatches, kLastMicroBatch };

  template <typename Function>
  void for_each_unit(const Function& function) const;
  std::shared_ptr<Unit> unit_at(int index) const;
  void add_units_of(Units& units, const Site& site) const;
  Units units_in_use() const;
  // Whether a unit's gradient reaches `.grad` at the end of this pass or step.
  bool delivers(const Unit& unit) const;
  bool may_reduce_now(int index, const Unit& unit) const;

  // Releases what is not needed, and gathers what is. A negotiation also starts to fetch `ahead`.
  void arrange(const Units& ahead);
  void release_besides(const Units& kept);
  void swap_for(const Units& in_use);
  void start_gather(int index);
  void start_reduce(int index);
  void finish_reductions();

  // Goes on to the visit that needs these units, and returns whether they are on their way.
  bool follow_program(const Units& in_use);
  void make_visit(const Instruction& instruction, size_t position);
  void start_replica_sum_early(int index);

  void request(const Units& in_use, const Units& ahead);
  GatherRequests negotiate(GatherRequests requests);
  // Serves the others until all have arrived somewhere, and fails unless that is the same place.
  void meet(Arrival arrival);
  [[noreturn]] void fail_to_reconcile(Arrival arrival, const std::vector<int>& ranks);

  void enter_backward(const std::shared_ptr<Pass>& pass, const Span& span);
  void begin_backward();
  void finish_backward();
  // Drops the calls of a pass that has raised, which never get to their end.
  void forget_running_calls();
  void end_step();
  void update_guard();

  int64_t accumulation_steps_;
  std::vector<int> shard_ranks_;
  std::vector<int> data_ranks_;
  // The units own it, so that its spare memory goes with the last of them.
  std::weak_ptr<BufferPool> pool_;
  std::recursive_mutex mutex_;
  std::vector<Entry> entries_;
  std::map<const Unit*, int> index_of_;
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
  bool replicas_run_apart_ = false;
  // By unit, during a step.
  std::vector<UnitPolicy> policies_;
  // It is set for as long as the step's program is followed.
  std::function<void()> leave_program_;
  const Instruction* running_ = nullptr;
  size_t next_visit_ = 0;
  // Those that the program has gathered, and not yet freed.
  Units planned_;
  // What the running pass has needed so far.
  PassPath path_;

  int64_t passes_ = 0;
  // Those with a graph, since the last backward pass. Only its last bits matter.
  uint8_t forward_passes_ = 0;
  std::optional<ShardedCompute> guard_;
};

template <typename Function>
void ShardingEngine::for_each_unit(const Function& function) const {
  for (int index = 0; index < std::ssize(entries_); ++index) {
    if (const std::shared_ptr<Unit> unit = entries_[index].unit.lock()) function(index, *unit);
  }
}

}  // namespace shardwright
