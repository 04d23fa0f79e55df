#include "shardwright/runtime/pipeline/executor.h"

#include <ATen/Functions.h>

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/timing.h"

namespace shardwright {
namespace {

// Without the traceback that torch or Python adds.
std::string text_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  const std::string text = own != nullptr ? own->what_without_backtrace() : error.what();
  return text.substr(0, text.find("\n\nAt:"));
}

PipelineExecutor::Setup checked_setup(PipelineExecutor::Setup setup) {
  check_pipeline_ranks(setup.ranks, setup.own_mesh->communicator()->rank_count());
  if (std::ranges::count(setup.ranks, setup.own_mesh->rank()) == 0)
    fail("rank ", setup.own_mesh->rank(), " is not in its own pipeline ", bracketed(setup.ranks));
  return setup;
}

}  // namespace

class PipelineExecutor::Run {
 public:
  Run(PipelineExecutor& owner, const Schedule& schedule, const Step& step)
      : owner_(owner),
        communicator_(*owner.setup_.own_mesh->communicator()),
        schedule_(schedule),
        step_(step),
        largest_payloads_(schedule.stage_count()),
        lockstep_(step.lockstep_ranks ? &communicator_.tree(*step.lockstep_ranks) : nullptr) {}

  std::vector<double> follow(const Instructions& program) {
    owner_.measured_.clear();
    std::vector<StageTransport::Posting> postings;
    for (const Instruction& instruction : program) {
      if (instruction.kind != Instruction::Kind::kCompute) {
        postings.push_back(posting_for(instruction));
        continue;
      }
      owner_.transport_.post(std::exchange(postings, {}));
      compute(instruction.action);
    }
    owner_.transport_.post(postings);
    const WaitLedger::Entry idle(&WaitLedger::Seconds::bubbles);
    owner_.transport_.finish();
    owner_.capacities_ = largest_payloads_;
    return agree();
  }

  bool has_agreed() const { return has_agreed_; }

 private:
  using Key = std::pair<int, int>;
  static Key key_of(const Action& action) { return {action.stage, action.micro_batch}; }
  int id_of(const Action& action) const { return static_cast<int>(schedule_.index_of(action)); }

  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  // A gradient's size follows from what went forward, so both ends know it exactly.
  int64_t capacity_for(const Action& action) {
    if (!owner_.transport_.uses_capacities()) return 0;
    return action.work == Work::kForward ? owner_.capacities_[action.stage]
                                         : gradient_bytes_[{action.stage - 1, action.micro_batch}];
  }

  StageTransport::Posting posting_for(const Instruction& instruction) {
    const Action& action = instruction.action;
    const int peer = owner_.setup_.ranks[instruction.peer];
    const bool sends = instruction.kind == Instruction::Kind::kSend;
    StageTransport::Posting posting{peer, id_of(action), capacity_for(action),
                                    concatenate("the pipeline's transfer of ", to_string(action),
                                                sends ? " to rank " : " from rank ", peer)};
    if (sends) posting.sent = std::move(packed_.extract(posting.id).mapped());
    return posting;
  }

  void note_payload(const Action& action, const StageMessage& message, int64_t bytes) {
    if (action.work != Work::kForward) return;
    largest_payloads_[action.stage] = std::max(largest_payloads_[action.stage], bytes);
    gradient_bytes_[key_of(action)] = gradient_bytes_of(message);
  }

  StageMessage take_input(const Action& action) {
    const std::optional<int> stage = schedule_.source_of(action);
    if (!stage) return {};
    const Action source{*stage, action.work, action.micro_batch};
    if (auto kept = handed_over_.extract(id_of(source))) return std::move(kept.mapped());
    const WaitLedger::Entry idle(&WaitLedger::Seconds::bubbles);
    StageTransport::Delivery delivery = owner_.transport_.take(id_of(source));
    note_payload(source, delivery.message, delivery.payload_bytes);
    return std::move(delivery.message);
  }

  void pass_on(const Action& action, StageMessage result) {
    const std::optional<int> stage = schedule_.target_of(action);
    if (!stage) return;
    if (schedule_.rank_of_stage[*stage] == schedule_.rank_of_stage[action.stage]) {
      for (at::Tensor& tensor : result.tensors)
        tensor = tensor.defined() ? tensor.detach() : tensor;
      handed_over_[id_of(action)] = std::move(result);
      return;
    }
    const PurposeScope purpose({"a tensor that leaves its stage"});
    PackedStageMessage packed =
        pack_stage_message(result, owner_.setup_.own_mesh->device(), capacity_for(action));
    note_payload(action, result, packed.payload_bytes);
    packed_[id_of(action)] = std::move(packed);
  }

  StageMessage run_forward(const Action& action, StageMessage input) {
    StageGraph& graph = graphs_[key_of(action)];
    graph.enter(input);
    StageMessage output = step_.forward(action, std::move(input));
    graph.leave(output);
    if (schedule_.target_of(action)) return output;
    for (const at::Tensor& loss : output.tensors)
      loss_gradients_[action.micro_batch].push_back(at::ones_like(loss));
    return {};
  }

  StageMessage run_action(const Action& action, StageMessage input) {
    if (action.work == Work::kForward) return run_forward(action, std::move(input));
    StageGraph& graph = graphs_.at(key_of(action));
    if (action.work == Work::kWeightGradient) {
      graph.run_weight_gradients();
      return {};
    }
    if (!schedule_.source_of(action))
      input.tensors = std::exchange(loss_gradients_[action.micro_batch], {});
    return graph.run_backward(input.tensors, action.work == Work::kInputGradient);
  }

  void compute(const Action& action) {
    StageMessage input = take_input(action);
    has_stopped_ = has_stopped_ || input.has_failed;
    const ProfileRange range("pipeline", to_string(action));
    const double start = seconds();
    bool has_passed_on = false;
    guarded(action, [&] {
      step_.begin(action);
      if (has_stopped_) return;
      pass_on(action, run_action(action, std::move(input)));
      has_passed_on = true;
    });
    if (!has_passed_on) pass_on(action, {.has_failed = true});
    guarded(action, [&] { step_.end(action); });
    owner_.measured_.push_back({action, start, seconds()});
  }

  template <typename Function>
  void guarded(const Action& action, const Function& function) {
    try {
      function();
    } catch (const std::exception& error) {
      // A call that failed has ended the job already.
      communicator_.monitor().expect_alive();
      if (std::exchange(has_stopped_, true) && error_) return;
      error_ = std::current_exception();
      error_text_ = concatenate("stage ", action.stage, " raised in micro-batch ",
                                action.micro_batch, ": ", text_of(error));
      if (!communicator_.fails_together(lockstep_, error_text_)) throw;
    }
  }

  std::vector<double> agree() {
    const PurposeScope purpose({"the end of a pipeline's step"});
    const Group& group = owner_.finishing_group_;
    std::vector<double> own = step_.totals();
    own.push_back(error_ ? 1 : 0);
    const at::Tensor sums = group.all_reduce(at::tensor(own, at::kDouble), ReduceOp::kSum);
    std::vector<double> totals(sums.const_data_ptr<double>(),
                               sums.const_data_ptr<double>() + sums.numel());
    const std::vector<std::string> texts =
        totals.back() > 0 ? group.gather_texts(error_text_, at::kCPU) : std::vector<std::string>{};
    has_agreed_ = true;
    if (error_) std::rethrow_exception(error_);
    const auto first = std::ranges::find_if_not(texts, &std::string::empty);
    TORCH_CHECK(first == texts.end(), "the pipeline's step failed on rank ",
                group.ranks()[first - texts.begin()], ", where ", *first);
    totals.pop_back();
    return totals;
  }

  PipelineExecutor& owner_;
  Communicator& communicator_;
  const Schedule& schedule_;
  const Step& step_;
  std::vector<int64_t> largest_payloads_;
  const AgreementTree* lockstep_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();

  std::map<Key, StageGraph> graphs_;
  // Under the stage that gets the gradients.
  std::map<Key, int64_t> gradient_bytes_;
  std::map<int, std::vector<at::Tensor>> loss_gradients_;
  // Results, by their action: for another rank, and for another stage of this one.
  std::map<int, PackedStageMessage> packed_;
  std::map<int, StageMessage> handed_over_;

  bool has_stopped_ = false;
  bool has_agreed_ = false;
  std::exception_ptr error_;
  std::string error_text_;
};

PipelineExecutor::PipelineExecutor(Setup setup)
    : setup_(checked_setup(std::move(setup))),
      transport_(*setup_.own_mesh, setup_.ranks, setup_.rank_of_stage, setup_.transport),
      finishing_group_(setup_.own_mesh->communicator()->group(setup_.finishing_ranks, true)),
      capacities_(setup_.rank_of_stage.size()) {}

std::vector<double> PipelineExecutor::run(const Schedule& schedule, const Instructions& program,
                                          const Step& step) {
  if (schedule.rank_of_stage != setup_.rank_of_stage)
    fail("the schedule has the stages on other ranks than this pipeline");
  Run run(*this, schedule, step);
  try {
    return run.follow(program);
  } catch (const std::exception&) {
    // Ranks that wait for this one would otherwise learn of it only when the process ends.
    if (!run.has_agreed()) setup_.own_mesh->communicator()->abort();
    throw;
  }
}

}  // namespace shardwright
