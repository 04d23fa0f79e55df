// Following the forward and the backward pass through the sites.

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/sharding/engine.h"

namespace shardwright {
namespace {

void expect_same_kind(bool is_same) {
  TORCH_CHECK(is_same,
              "a sharded parameter cannot change its dtype or shape; convert the model before "
              "sharding it, or use a MixedPrecisionPolicy");
}

Unit::Writes keep_writes(const Site& site) {
  Unit::Writes worst = Unit::Writes::kKept;
  for (const std::shared_ptr<Unit>& unit : site.units)
    worst = std::max(worst, unit->keep_writes(false));
  return worst;
}

void expect_kept(Unit::Writes writes) {
  expect_same_kind(writes != Unit::Writes::kOfAnotherKind);
  TORCH_CHECK(writes == Unit::Writes::kKept,
              "both an unsharded weight and its shard have been changed, the shard perhaps by an "
              "optimizer's step, and the two cannot be combined. Call reshard() between them");
}

}  // namespace

ShardingEngine::ShardingEngine(const DeviceMesh& mesh, const AxisPart& shard_part,
                               const Parts& data_parts, int64_t accumulation_steps)
    : GradientSync(mesh, as_set(data_parts)),
      accumulation_steps_(accumulation_steps),
      shard_ranks_(mesh.group_along({shard_part}).ranks()),
      data_ranks_(mesh.group_along(data_parts_).ranks()) {}

std::shared_ptr<Unit> ShardingEngine::add_unit(const std::vector<Unit::Member>& members,
                                               const UnitOptions& options) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  // Scalars cannot be cut, so their unit is whole on every rank.
  const LayoutRef layout = layout_of(members.at(0).shard);
  const AxisPart part = layout->ragged().value_or(Ragged{}).part;
  const std::shared_ptr<BufferPool> pool =
      pool_.expired() ? std::make_shared<BufferPool>() : pool_.lock();
  pool_ = pool;
  auto unit = std::make_shared<Unit>(members, mesh_, part,
                                     without(data_parts_, layout->split_parts()).value_or(Parts{}),
                                     options, pool);
  index_of_[unit.get()] = static_cast<int>(entries_.size());
  entries_.push_back({unit, parameter_count_});
  parameter_count_ += unit->size();
  return unit;
}

void ShardingEngine::bind_unit(const std::shared_ptr<Unit>& unit,
                               const std::vector<at::Tensor>& leaves) {
  const std::scoped_lock lock(mutex_);
  const int index = index_of_.at(unit.get());
  unit->bind(leaves, [self = weak_from_this(), index] {
    const std::shared_ptr<ShardingEngine> engine = self.lock();
    if (!engine) return;
    const std::scoped_lock gradient_lock(engine->mutex_);
    engine->begin_backward();
    engine->with_gradient_.insert(index);
  });
}

void ShardingEngine::add_units_of(Units& units, const Site& site) const {
  for (const std::shared_ptr<Unit>& unit : site.units) units.insert(index_of_.at(unit.get()));
}

ShardingEngine::Units ShardingEngine::units_in_use() const {
  Units units;
  for (const Span* call : calls_) add_units_of(units, *call->site);
  for (const Span* span = backward_span_; span != nullptr; span = span->parent)
    add_units_of(units, *span->site);
  for (const std::shared_ptr<Site>& site : held_) add_units_of(units, *site);
  return units;
}

void ShardingEngine::update_guard() {
  const bool computes = !calls_.empty() || replicas_run_apart_;
  if (!computes) guard_.reset();
  if (computes && !guard_) guard_.emplace();
}

void ShardingEngine::enter(const std::shared_ptr<Site>& site) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  for (const std::shared_ptr<Unit>& unit : site->units) expect_same_kind(unit->is_intact());
  if (calls_.empty()) {
    for (const std::shared_ptr<Site>& held : held_) expect_kept(keep_writes(*held));
    if (torch::autograd::get_current_graph_task_id() == -1) {
      // A backward pass that raised never got to its end.
      if (std::exchange(is_in_backward_, false))
        for_each_unit([](int, Unit& unit) { unit.drop_gradients(); });
      backward_span_ = nullptr;
      // The next pass comes after an update of the weights, so it is too early to fetch for it.
      last_entered_.reset();
      if (phase_ == Phase::kOutsideStep) for_each_unit([](int, Unit& unit) { unit.catch_up(); });
    }
    pass_ = std::make_shared<Pass>();
    last_ended_ = nullptr;
  }
  calls_.push_back(&pass_->spans.emplace_back(
      Span{site, calls_.empty() ? nullptr : calls_.back(), at::RecordFunction::currentThreadId(),
           at::sequence_number::peek(), UINT64_MAX, last_ended_}));
  update_guard();
  if (site->units.empty()) return;
  Units ahead;
  if (is_in_backward_) {
    // Recomputation must not undo what the backward pass has fetched.
    ahead = fetched_ahead_;
  } else {
    if (const auto last = last_entered_.lock(); last) last->successor = site;
    last_entered_ = site;
    if (const auto next = site->successor.lock()) add_units_of(ahead, *next);
  }
  arrange(ahead);
}

void ShardingEngine::leave(const std::shared_ptr<Site>& site,
                           const std::vector<at::Tensor>& outputs) {
  const std::scoped_lock lock(mutex_);
  // An earlier hook may have raised before `enter` was called.
  if (calls_.empty() || calls_.back()->site != site) return;
  Span& span = *calls_.back();
  calls_.pop_back();
  span.end_node = at::sequence_number::peek();
  if (!calls_.empty()) calls_.back()->last_child = &span;
  last_ended_ = &span;
  const bool has_graph = at::GradMode::is_enabled() && span.end_node > span.first_node;
  const bool is_hooked =
      has_graph &&
      passes_with_graphs_->hook_backward(
          pass_, span, outputs, [self = shared_from_this()](const auto& pass, const Span& own) {
            self->enter_backward(pass, own);
          });
  const PlainMode mode;
  const StepContext* step = StepContext::current();
  const bool is_one_program = step == nullptr || step->independent_parts.empty();
  at::Tensor written;
  Unit::Writes kept = Unit::Writes::kKept;
  for (const std::shared_ptr<Unit>& unit : site->units) {
    if (is_one_program && unit->may_keep_writes_of_module()) {
      kept = std::max(kept, unit->keep_writes(true));
    } else if (at::Tensor leaf = unit->drop_writes(); leaf.defined()) {
      written = std::move(leaf);
    }
    Entry& entry = entries_[index_of_.at(unit.get())];
    if (has_graph && !is_in_backward_ && !site->reshards_after_forward.value_or(!calls_.empty()))
      entry.awaits_backward = true;
    // Nothing would tell us when its backward pass begins.
    if (has_graph && !is_hooked && !is_in_backward_) entry.is_pinned = true;
  }
  update_guard();
  swap_for(units_in_use());
  if (calls_.empty()) {
    pass_.reset();
    if (!is_in_backward_ && phase_ == Phase::kOutsideStep) meet(Arrival::kAfterForward);
    if (!is_in_backward_ && phase_ == Phase::kOutsideStep && has_graph) ++forward_passes_;
    // What was used last is needed first by the backward pass, if there will be one.
    if (!is_in_backward_ && !has_graph) release_besides(units_in_use());
  }
  TORCH_CHECK(
      !written.defined(), "a module has written to its parameter of shape ", written.sizes(),
      " while it ran. A sharded parameter keeps only what a forward pass writes while replicas run "
      "as one program: pass mixes_samples=True to parallelize, or name the parameter in "
      "fully_shard's ignored_params");
  expect_kept(kept);
}

void ShardingEngine::hold(const std::shared_ptr<Site>& site, bool holds) {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  std::erase(held_, site);
  if (holds) held_.push_back(site);
  const Unit::Writes writes = keep_writes(*site);
  for (const std::shared_ptr<Unit>& unit : site->units) {
    if (holds) unit->catch_up();
    if (!holds) entries_[index_of_.at(unit.get())].awaits_backward = false;
  }
  arrange({});
  if (calls_.empty() && !is_in_backward_ && phase_ == Phase::kOutsideStep)
    meet(Arrival::kAfterForward);
  expect_kept(writes);
}

void ShardingEngine::begin_backward() {
  if (std::exchange(is_in_backward_, true)) return;
  builds_graph_ = false;
  if (phase_ == Phase::kOutsideStep) {
    // A later forward pass may have run while weights were frozen, as a reference without adapters.
    const PlainMode mode;
    for_each_unit([](int, Unit& unit) { unit.catch_up(); });
  }
  torch::autograd::Engine::get_default_engine().queue_callback(
      [self = shared_from_this()] { self->finish_backward(); });
}

void ShardingEngine::enter_backward(const std::shared_ptr<Pass>& pass, const Span& span) {
  const std::scoped_lock lock(mutex_);
  if (backward_span_ == &span && is_in_backward_) return;
  begin_backward();
  builds_graph_ = builds_graph_ || at::GradMode::is_enabled();
  const PlainMode mode;
  const Span* next = span.last_child != nullptr ? span.last_child : span.previous;
  const Span* inner = backward_span_;
  while (inner != nullptr && inner != &span) inner = inner->parent;
  backward_pass_ = pass;
  backward_span_ = &span;
  // Back in a call that it never left, or in one without units, there is nothing to fetch.
  if (inner != nullptr || span.site->units.empty()) {
    swap_for(units_in_use());
    return;
  }
  for (const int index : units_in_use()) {
    entries_[index].awaits_backward = false;
    // With create_graph, new nodes save the weights, and belong to no span.
    entries_[index].is_pinned = entries_[index].is_pinned || builds_graph_;
  }
  Units ahead;
  if (next != nullptr) add_units_of(ahead, *next->site);
  arrange(ahead);
}

void ShardingEngine::finish_backward() {
  const std::scoped_lock lock(mutex_);
  const PlainMode mode;
  is_in_backward_ = false;
  backward_span_ = nullptr;
  backward_pass_.reset();
  for (Entry& entry : entries_) {
    entry.awaits_backward = false;
    entry.is_pinned = entry.is_pinned && builds_graph_;
  }
  arrange({});
  // What is held back waits for its unit's next gradient, or for the end.
  with_gradient_.clear();
  if (phase_ == Phase::kOutsideStep) finish_plain_backward();
}

void ShardingEngine::forget_running_calls() {
  calls_.clear();
  pass_.reset();
  is_in_backward_ = false;
  backward_span_ = nullptr;
  backward_pass_.reset();
  update_guard();
  swap_for(units_in_use());
}

}  // namespace shardwright
