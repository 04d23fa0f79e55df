#include "shardwright/runtime/pipeline/absent_stages.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/pipeline/stage_graph.h"

namespace shardwright {

void AbsentStages::note_result(int stage, const StageMessage& result) {
  if (results_.contains(stage)) return;
  const auto packed = [&](const StageMessage& message) {
    PackedStageMessage own = pack_stage_message(message, mesh_.device(), 0);
    // As a string's bytes, they do not count as memory of the rank's tensors, even on a CPU.
    const auto bytes = std::make_shared<std::string>(own.payload_bytes, '\0');
    own.payload = at::from_blob(
                      bytes->data(), {own.payload_bytes}, [bytes](void*) {}, at::kByte)
                      .copy_(own.payload);
    return own;
  };
  results_[stage] = packed(result);
  StageMessage gradients{result.tensors, std::vector<bool>(result.tensors.size())};
  for (size_t index = 0; index < result.tensors.size(); ++index) {
    if (!result.wants_gradient[index]) gradients.tensors[index] = at::Tensor();
  }
  gradients_[stage] = packed(gradients);
}

void AbsentStages::run_up_to(int stage, const RunStage& run) {
  if (stage < 0 || results_.contains(stage)) return;
  run_up_to(stage - 1, run);
  StageMessage input;
  if (stage > 0) {
    const PackedStageMessage& earlier = results_.at(stage - 1);
    input = unpack_stage_message(
        earlier.header, earlier.payload.to(mesh_.device(), at::kByte, false, /*copy=*/true), mesh_,
        0);
  }
  StageGraph graph;
  graph.enter(input);
  StageMessage result = run(stage, std::move(input));
  graph.leave(result);
  note_result(stage, result);
}

const PackedStageMessage& AbsentStages::result_of(const Action& action) const {
  return action.work == Work::kForward ? results_.at(action.stage)
                                       : gradients_.at(action.stage - 1);
}

}  // namespace shardwright
