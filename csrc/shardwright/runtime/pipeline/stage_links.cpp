#include "shardwright/runtime/pipeline/stage_links.h"

#include "shardwright/core/error.h"
#include "shardwright/core/step/transfers.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/timing.h"

namespace shardwright {

StageLinks::StageLinks(const DeviceMesh& own_mesh, std::vector<int> ranks,
                       const std::vector<int>& rank_of_stage, PipelineTransport transport)
    : mesh_(own_mesh), ranks_(std::move(ranks)), capacities_(rank_of_stage.size()) {
  check_pipeline_ranks(ranks_, mesh_.communicator()->rank_count());
  if (std::ranges::count(ranks_, mesh_.rank()) == 0)
    fail("rank ", mesh_.rank(), " is not in its own pipeline ", bracketed(ranks_));
  if (ranks_.size() > 1)
    transport_ = std::make_unique<StageTransport>(mesh_, ranks_, rank_of_stage, transport);
  if (mesh_.communicator()->is_rehearsal()) absent_ = std::make_unique<AbsentStages>(mesh_);
}

void StageLinks::begin_step(const Schedule& schedule) {
  schedule_ = &schedule;
  largest_payloads_.assign(capacities_.size(), 0);
  gradient_bytes_.clear();
}

// A gradient's size follows from what went forward, so both ends know it exactly.
int64_t StageLinks::capacity_for(const Action& action) {
  if (!transport_->uses_capacities()) return 0;
  return action.work == Work::kForward ? capacities_[action.stage]
                                       : gradient_bytes_[{action.stage - 1, action.micro_batch}];
}

void StageLinks::note_payload(const Action& action, const StageMessage& message, int64_t bytes) {
  if (action.work != Work::kForward) return;
  largest_payloads_[action.stage] = std::max(largest_payloads_[action.stage], bytes);
  gradient_bytes_[{action.stage, action.micro_batch}] = gradient_bytes_of(message);
}

void StageLinks::queue(const Instruction& transfer) {
  const Action& action = transfer.action;
  const int peer = ranks_[transfer.peer];
  const bool sends = transfer.kind == Instruction::Kind::kSend;
  queued_.push_back({peer, id_of(action), capacity_for(action),
                     concatenate("the pipeline's transfer of ", to_string(action),
                                 sends ? " to rank " : " from rank ", peer)});
  if (sends) queued_.back().sent = std::move(packed_.extract(id_of(action)).mapped());
}

void StageLinks::start() {
  if (transport_) transport_->post(std::exchange(queued_, {}));
}

void StageLinks::prepare_input(const Action& action, const AbsentStages::RunStage& run) {
  if (absent_ && action.work == Work::kForward) absent_->run_up_to(action.stage - 1, run);
}

StageMessage StageLinks::take_input(const Action& action) {
  const std::optional<int> stage = schedule_->source_of(action);
  if (!stage) return {};
  const Action source{*stage, action.work, action.micro_batch};
  if (auto kept = handed_over_.extract(id_of(source))) return std::move(kept.mapped());
  const WaitLedger::Entry idle(&WaitLedger::Seconds::bubbles);
  StageTransport::Delivery delivery =
      transport_->take(id_of(source), absent_ ? &absent_->result_of(source) : nullptr);
  note_payload(source, delivery.message, delivery.payload_bytes);
  return std::move(delivery.message);
}

void StageLinks::pass_on(const Action& action, StageMessage result) {
  const std::optional<int> stage = schedule_->target_of(action);
  if (!stage) return;
  if (absent_ && action.work == Work::kForward) absent_->note_result(action.stage, result);
  if (schedule_->rank_of_stage[*stage] == schedule_->rank_of_stage[action.stage]) {
    for (at::Tensor& tensor : result.tensors) tensor = tensor.defined() ? tensor.detach() : tensor;
    handed_over_[id_of(action)] = std::move(result);
    return;
  }
  const PurposeScope purpose({"a tensor that leaves its stage"});
  PackedStageMessage packed = pack_stage_message(result, mesh_.device(), capacity_for(action));
  note_payload(action, result, packed.payload_bytes);
  packed_[id_of(action)] = std::move(packed);
}

void StageLinks::finish_step() {
  if (!transport_) return;
  start();
  const WaitLedger::Entry idle(&WaitLedger::Seconds::bubbles);
  transport_->finish();
  capacities_ = largest_payloads_;
}

}  // namespace shardwright
