#include "shardwright/runtime/step/executor.h"

#include <ATen/Functions.h>
#include <c10/util/ScopeExit.h>

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/agreement.h"
#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/comm/timing.h"
#include "shardwright/runtime/head/head_weights.h"
#include "shardwright/runtime/kernels/random.h"
#include "shardwright/runtime/parallel/gradient_reducer.h"
#include "shardwright/runtime/pipeline/stage_graph.h"

namespace shardwright {
namespace {

// Returns an error's message without the traceback that torch or Python adds.
std::string text_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  const std::string text = own != nullptr ? own->what_without_backtrace() : error.what();
  return text.substr(0, text.find("\n\nAt:"));
}

}  // namespace

class Executor::Run {
 public:
  Run(Executor& executor, const Step& step)
      : executor_(executor),
        links_(executor.links_),
        mesh_(*executor.setup_.own_mesh),
        job_(*mesh_.communicator()),
        step_(step),
        schedule_(step.order->schedule),
        sync_(step.sync.get()),
        has_backward_(schedule_.actions[0].back().work != Work::kForward),
        known_paths_(executor.known_paths_[has_backward_ ? 1 : 0]),
        lockstep_(step.lockstep_ranks ? &job_.tree(*step.lockstep_ranks) : nullptr) {
    context_->mesh = &mesh_;
    context_->owner = step.owner;
    if (step.loss) totals_ = std::make_unique<LossTotals>(*step.loss, mesh_.device());
  }

  Result run() {
    // A thread may keep its copy of the context beyond the step.
    const auto clear = c10::make_scope_exit([&] { *context_ = {}; });
    const Instructions& instructions = begin();
    try {
      follow(instructions);
    } catch (const std::exception&) {
      // Ranks that wait for this one would otherwise learn of it only when the process ends.
      if (!has_closed_) job_.abort();
      if (has_begun_sync_) sync_->abandon_step(has_closed_ && !job_.monitor().has_ended());
      HeadWeights::stop_borrowing();
      throw;
    }
    HeadWeights::stop_borrowing();
    return {totals_ ? totals_->loss() : at::Tensor(), std::move(context_->expert_loads)};
  }

 private:
  using Kind = Instruction::Kind;
  using Key = std::pair<int, int>;
  static Key key_of(const Action& action) { return {action.stage, action.micro_batch}; }
  bool is_pipeline() const { return schedule_.stage_count() > 1; }

  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  const Instructions& begin() {
    StepOutline outline{.sums_loss = step_.loss.has_value(),
                        .sums_tied_gradients = step_.sum_tied_gradients != nullptr};
    if (sync_ != nullptr && step_.opening) {
      const Opening& opening = *step_.opening;
      known_paths_.begin_step();
      sync_->begin_step({step_.replicas_run_apart, opening.sync_flags,
                         opening.may_follow_program ? known_paths_.paths() : nullptr,
                         [this] { leave_program(); }},
                        outline);
      has_begun_sync_ = true;
      context_->data_mesh = &sync_->mesh();
      if (step_.replicas_run_apart)
        context_->independent_parts = sync_->mesh().replica_parts_in(sync_->data_parts());
    }
    links_.begin_step(schedule_);
    executor_.measured_.clear();
    executor_.has_failed_together_ = false;
    return executor_.program_for(step_, outline).instructions;
  }

  void follow(const Instructions& instructions) {
    for (rest_ = instructions; !rest_.empty(); rest_ = rest_.subspan(1)) {
      const Instruction& instruction = rest_.front();
      if (instruction.kind == Kind::kSumTiedGradients) {
        // They move between stages, which all ranks do as one program, outside the context.
        step_.sum_tied_gradients(shared_flags_);
      } else if (instruction.kind == Kind::kSend || instruction.kind == Kind::kReceive) {
        links_.queue(instruction);
      } else {
        const StepContext::Scope scope(context_);
        links_.start();
        if (instruction.kind == Kind::kCompute) compute(instruction);
        if (instruction.kind == Kind::kSumLoss && !has_run_ahead_) sum_loss(true);
        if (instruction.kind == Kind::kSumGradients) close();
      }
    }
  }

  void compute(const Instruction& instruction) {
    const Action& action = instruction.action;
    links_.prepare_input(action, [&](int stage, StageMessage earlier) {
      const Action absent{stage, Work::kForward, action.micro_batch};
      enter_micro_batch(absent);
      return step_.forward(absent, std::move(earlier)).message;
    });
    StageMessage input = links_.take_input(action);
    has_stopped_ = has_stopped_ || input.has_failed;
    const ProfileRange range(is_pipeline() ? "pipeline" : "step", to_string(action));
    const double start = seconds();
    const bool has_rows = enter_micro_batch(action);
    if (sync_ != nullptr) sync_->begin_pass(instruction);
    const bool starts_sums = is_pipeline() && is_last_pass() && sync_->sum_before_scaling();
    const auto hand_over = [&](std::optional<Action> coming) {
      if (starts_sums && step_.hand_over_gradients) step_.hand_over_gradients(coming);
    };
    if (!has_stopped_) {
      guarded(&action, [&] {
        hand_over(action);
        links_.pass_on(action, has_rows ? run_action(action, std::move(input)) : StageMessage{});
      });
    }
    if (has_stopped_) links_.pass_on(action, {.has_failed = true});
    if (!has_stopped_) guarded(&action, [&] { hand_over({}); });
    has_started_sums_ = starts_sums;
    if (sync_ != nullptr) {
      PassPath path = sync_->end_pass();
      if (has_rows) known_paths_.note_pass(action, std::move(path.visits), std::move(path.kept));
      // The next message may depend on a replica that waits for this one.
      if (is_pipeline()) sync_->wait_for_replicas();
    }
    context_->stage = -1;
    context_->randomness = nullptr;
    executor_.measured_.push_back({action, start, seconds()});
  }

  bool is_last_pass() const {
    return sync_ != nullptr && has_backward_ && totals_ &&
           std::ranges::find(rest_.subspan(1), Kind::kCompute, &Instruction::kind) == rest_.end();
  }

  // Tells the context what is running, and returns whether the micro-batch has any rows.
  bool enter_micro_batch(const Action& action) {
    context_->stage = action.stage;
    if (!step_.opening) return true;
    const MicroBatch& micro_batch = step_.micro_batches.at(action.micro_batch);
    if (micro_batch.rows.size() == 0) return false;
    context_->is_filler = micro_batch.is_filler;
    // Recomputation needs the forward pass's keys.
    context_->randomness =
        &randomness_.try_emplace(key_of(action), step_.opening->seed, micro_batch.rows)
             .first->second;
    return true;
  }

  StageMessage run_action(const Action& action, StageMessage input) {
    if (action.work == Work::kForward) return run_forward(action, std::move(input));
    StageGraph& graph = graphs_.at(key_of(action));
    if (action.work == Work::kWeightGradient) {
      graph.run_weight_gradients();
      return {};
    }
    if (auto ended = losses_.extract(key_of(action))) {
      const auto& [loss, weight] = ended.mapped();
      input.tensors = {totals_ ? totals_->gradient_of(loss, weight) : at::ones_like(loss)};
    }
    using Products = StageGraph::WeightProducts;
    // Without a pipeline, every parameter has a hook that takes its gradient.
    const Products whole = is_pipeline() ? Products::kAddInPlace : Products::kLeaveAlone;
    return graph.run_backward(input.tensors,
                              action.work == Work::kInputGradient ? Products::kDefer : whole);
  }

  StageMessage run_forward(const Action& action, StageMessage input) {
    StageGraph& graph = graphs_[key_of(action)];
    graph.enter(input);
    Forward output = step_.forward(action, std::move(input));
    graph.leave(output.message);
    // The first of two passes makes graphs, so that it takes the same path as the second.
    if (!has_backward_) {
      graphs_.erase(key_of(action));
      for (at::Tensor& tensor : output.message.tensors) {
        if (tensor.defined() && tensor.requires_grad()) tensor = tensor.detach();
      }
    }
    if (schedule_.target_of(action) || output.message.tensors.empty())
      return std::move(output.message);
    const at::Tensor& loss = output.message.tensors[0];
    const at::Tensor weight =
        totals_ ? totals_->add(loss, output.weight, output.divisor) : at::Tensor();
    if (loss.requires_grad()) losses_[key_of(action)] = {loss.detach(), weight};
    return {};
  }

  // Runs code of the model or of the user. An error stops this rank's computing.
  template <typename Function>
  void guarded(const Action* action, const Function& function) {
    try {
      function();
    } catch (const std::exception& error) {
      step_.note_error();
      // A call that failed has ended the job already.
      job_.monitor().expect_alive();
      has_stopped_ = true;
      std::string place = is_pipeline() ? "a stage raised" : "the model raised";
      if (action != nullptr && is_pipeline())
        place = concatenate("stage ", action->stage, " raised");
      if (action != nullptr) place += concatenate(" in micro-batch ", action->micro_batch);
      context_->error = std::current_exception();
      context_->failure = concatenate(place, ": ", text_of(error));
      if (!job_.fails_together(lockstep_, *context_->failure)) throw;
    }
  }

  void sum_loss(bool is_complete) {
    const bool is_last_pass_next = rest_.size() > 1 && rest_[1].kind == Kind::kCompute;
    // The last gradients for the stage before have left by now.
    if (std::exchange(has_started_sums_, false)) sync_->start_remaining_sums();
    links_.finish_step();
    if (sync_ != nullptr && is_complete) sync_->wait_for_replicas();
    {
      // Here a pipeline's ranks wait for the one that ends last.
      std::optional<WaitLedger::Entry> idle;
      if (is_pipeline()) idle.emplace(&WaitLedger::Seconds::bubbles);
      factor_ = totals_->sum_over(job_.group(step_.loss_ranks), is_complete);
    }
    if (sync_ == nullptr || !is_complete || !has_backward_) return;
    sync_->scale_gradients(factor_);
    if (is_last_pass_next && !must_hold_gradients()) sync_->before_last_backward();
  }

  // Where replicas run as one program, a reducer adds to `.grad` during the last backward pass.
  // That is too early if the batches have yet to be compared.
  bool must_hold_gradients() const {
    return late_batch() != nullptr && !step_.replicas_run_apart &&
           dynamic_cast<const GradientReducer*>(sync_) != nullptr;
  }

  // A pass needs a unit that the program does not gather, and the other replicas know nothing of
  // that. So this rank first makes all the collectives that they will, and meets them in the second
  // agreement. From there on they serve it.
  //
  // In a pipeline they might wait for this rank's messages meanwhile. There, the path's key makes
  // all replicas leave the program at the same point, so that they can negotiate at once.
  void leave_program() {
    known_paths_.note_leaving();
    if (!is_pipeline()) {
      for (const Instruction& instruction : rest_) {
        if (instruction.kind == Kind::kCompute) sync_->run_rest_of(instruction);
        if (instruction.kind == Kind::kSumLoss) sum_loss(false);
      }
      agree(job_, executor_.setup_.step_ranks, {.flags = {1}}, kClosing);
      has_run_ahead_ = true;
    }
    sync_->stop_following();
  }

  // The first flag says that a rank has left the program, and is still working. Then come the
  // caller's, and those of each place.
  Outcome agree_on_outcome(Flags shared) {
    Flags own = sync_ != nullptr ? sync_->closing_flags(has_stopped_) : Flags{};
    own_flag_count_ = own.size();
    // Ranks that compute in lockstep have had the same errors, and have the same gradients.
    if (own.empty() && shared.empty() && !is_pipeline() && late_batch() == nullptr &&
        step_.lockstep_ranks &&
        step_.lockstep_ranks->size() == executor_.setup_.step_ranks.size()) {
      return {{.flags = {0}, .failure = context_->failure}};
    }
    shared.resize(step_.closing_flag_count);
    shared.insert(shared.begin(), 0);
    const Flags paths = known_paths_.flags();
    own.insert(own.end(), paths.begin(), paths.end());
    Vote vote{.flags = executor_.with_own_place(std::move(shared), own),
              .failure = context_->failure};
    if (late_batch() != nullptr) late_batch()->add_to(vote, true);
    return agree(job_, executor_.setup_.step_ranks, std::move(vote), kClosing);
  }

  // Returns the batch's digest if the opening could not compare its values.
  const BatchDigest* late_batch() const {
    return step_.opening ? step_.opening->batch.get() : nullptr;
  }

  Flags callers_flags() {
    Flags flags;
    if (step_.closing_flags && !has_stopped_)
      guarded(nullptr, [&] { flags = step_.closing_flags(factor_); });
    return flags;
  }

  void close() {
    links_.finish_step();
    if (has_run_ahead_) {
      sum_loss(true);
    } else if (sync_ != nullptr && !is_pipeline()) {
      sync_->wait_for_replicas();
    }
    const Flags callers = callers_flags();
    Outcome outcome = agree_on_outcome(callers);
    if (outcome.flags[0] != 0) {
      sync_->stop_following();
      sum_loss(true);
      outcome = agree_on_outcome(callers);
    }
    has_closed_ = true;
    if (late_batch() != nullptr && BatchDigest::differs_in(outcome, true)) throw BatchesDiffer();
    executor_.has_failed_together_ = outcome.failure.has_value();
    if (context_->error) std::rethrow_exception(context_->error);
    TORCH_CHECK(!outcome.failure, "the step failed on rank ", outcome.failed_rank, ", where ",
                outcome.failure.value_or(""));
    const auto shared = std::span(outcome.flags).subspan(1, step_.closing_flag_count);
    shared_flags_.assign(shared.begin(), shared.end());
    if (sync_ == nullptr) return;
    Flags own = executor_.of_own_place(outcome.flags, 1 + shared.size(),
                                       own_flag_count_ + KnownPaths::kFlagCount);
    known_paths_.end_step({own.end() - KnownPaths::kFlagCount, own.end()});
    own.resize(own_flag_count_);
    context_->independent_parts.clear();
    // An evaluation is no pass of an accumulation.
    has_backward_ ? sync_->finish_step(own) : sync_->abandon_step(true);
    has_begun_sync_ = false;
  }

  static constexpr std::string_view kClosing = "the end of a step";

  Executor& executor_;
  StageLinks& links_;
  const DeviceMesh& mesh_;
  Communicator& job_;
  const Step& step_;
  const Schedule& schedule_;
  GradientSync* sync_;
  bool has_backward_;
  KnownPaths& known_paths_;
  const AgreementTree* lockstep_;
  std::shared_ptr<StepContext> context_ = std::make_shared<StepContext>();
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();

  // From the instruction that is running to the end.
  std::span<const Instruction> rest_;
  std::map<Key, StageGraph> graphs_;
  std::map<Key, MicroBatchRandomness> randomness_;
  // The last stage's losses, each with its weight.
  std::map<Key, std::pair<at::Tensor, at::Tensor>> losses_;
  std::unique_ptr<LossTotals> totals_;
  at::Tensor factor_;
  Flags shared_flags_;
  size_t own_flag_count_ = 0;

  bool has_begun_sync_ = false;
  bool has_stopped_ = false;
  bool has_started_sums_ = false;
  bool has_run_ahead_ = false;
  bool has_closed_ = false;
};

Executor::Executor(Setup setup)
    : setup_(std::move(setup)),
      links_(*setup_.own_mesh, setup_.ranks, setup_.rank_of_stage, setup_.transport),
      place_(std::ranges::find(setup_.ranks, setup_.own_mesh->rank()) - setup_.ranks.begin()) {
  std::ranges::sort(setup_.step_ranks);
}

Flags Executor::with_own_place(Flags shared, const Flags& own) const {
  const size_t first = shared.size() + place_;
  shared.resize(shared.size() + own.size() * setup_.ranks.size());
  for (size_t index = 0; index < own.size(); ++index)
    shared[first + index * setup_.ranks.size()] = own[index];
  return shared;
}

Flags Executor::of_own_place(const Flags& all, size_t shared_count, size_t count) const {
  Flags own(count);
  for (size_t index = 0; index < count; ++index) {
    const size_t position = shared_count + place_ + index * setup_.ranks.size();
    if (position < all.size()) own[index] = all[position];
  }
  return own;
}

Executor::Opening Executor::open(const Share& share, GradientSync* sync) {
  const Flags own = sync != nullptr ? sync->opening_flags() : Flags{};
  const bool is_late = share.batch && !share.batch->is_ready();
  Vote vote{.flags = with_own_place({static_cast<uint8_t>(is_late)}, own),
            .sums = {share.seed, share.rows, share.labels},
            .maxima = {share.micro_batch_count},
            .failure = share.refusal,
            .compared = {share.path_key.value_or(-1), share.method_key}};
  if (share.batch) share.batch->add_to(vote, !is_late);
  const Outcome outcome = agree(*setup_.own_mesh->communicator(), setup_.step_ranks,
                                std::move(vote), "the start of a step");
  if (share.refusal) return {};
  if (outcome.failure) fail("rank ", outcome.failed_rank, " refused the call: ", *outcome.failure);
  const bool is_any_late = outcome.flags[0] != 0;
  if (share.batch && BatchDigest::differs_in(outcome, !is_any_late)) throw BatchesDiffer();
  if (outcome.differs[1]) {
    if (share.batch && share.batch->differs_between_ranks("the batch")) throw BatchesDiffer();
    fail(
        "ranks have come to different conclusions about how the model and its loss treat rows. ",
        "Give all ranks the same loss_fn, and the same modes and flags. If a hook reads values on ",
        "some ranks only, pass mixes_samples=False to parallelize.");
  }
  Opening opening{{outcome.sums[0], outcome.maxima[0], outcome.sums[1], outcome.sums[2]},
                  share.path_key && !outcome.differs[0],
                  outcome.sums_before.at(1),
                  of_own_place(outcome.flags, 1, own.size())};
  if (is_any_late) opening.batch = share.batch;
  return opening;
}

const StepProgram& Executor::program_for(const Step& step, const StepOutline& outline) {
  if (step.order != last_order_ || outline != last_outline_) {
    last_program_ = lower_step(step.order->schedule, step.order->instructions, outline);
    last_order_ = step.order;
    last_outline_ = outline;
  }
  return last_program_;
}

Executor::Result Executor::run(const Step& step) {
  if (step.order->schedule.rank_of_stage != setup_.rank_of_stage)
    fail("the schedule has the stages on other ranks than this pipeline");
  return Run(*this, step).run();
}

}  // namespace shardwright
