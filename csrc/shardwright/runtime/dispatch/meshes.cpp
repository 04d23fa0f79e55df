// Operands on different meshes. Single numbers follow the others, so that the norms of parameters
// on several meshes can be joined, and the result applied to each. Between steps, everything
// follows a tensor that is written to, so that one model's weights can be copied or averaged into
// another's.

#include <ATen/Functions.h>

#include <set>

#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

bool can_follow(const Operand& operand) { return operand.tensor.dim() == 0 && !operand.is_written; }

// Null if the call writes nothing, and in a step, where the other mesh's ranks may be elsewhere.
const Operand* written_operand(const Invocation& call) {
  if (StepContext::current() != nullptr || call.info.kind == OperatorInfo::Kind::kInPlaceView)
    return nullptr;
  const auto* found = std::ranges::find_if(call.operands, &Operand::is_written);
  return found != call.operands.end() ? found : nullptr;
}

// What has the shape of the written tensor goes straight to where that lies.
LayoutRef layout_beside(const Operand* written, const at::Tensor& tensor) {
  return written != nullptr && written->tensor.sizes() == tensor.sizes()
             ? layout_of(written->tensor)->with_pending({})
             : Layout::replicated(tensor.sizes());
}

const DeviceMesh& mesh_of_all(const Invocation& call) {
  std::set<int> ranks;
  for (const Operand& operand : call.operands) {
    if (operand.impl == nullptr) continue;
    if (!can_follow(operand)) return operand.impl->mesh();
    // A sub-mesh is another one on each rank, and its root the same.
    const DeviceMesh& root = operand.impl->mesh().root();
    if (root.observers() != nullptr) return *root.observers();
    const std::vector<int>& own = root.grid().ranks();
    ranks.insert(own.begin(), own.end());
  }
  return DeviceMesh::get(call.mesh().communicator(),
                         Mesh({static_cast<int>(ranks.size())}, {ranks.begin(), ranks.end()}),
                         call.mesh().device());
}

// Neighbours that share a mesh are stacked there, and travel together. Clipping has a norm for each
// parameter.
at::Tensor stack_numbers(const Invocation& call, const DeviceMesh& mesh) {
  const auto mesh_at = [&](size_t index) {
    const DistributedImpl* impl = call.operands[index].impl;
    return impl != nullptr ? &impl->mesh() : nullptr;
  };
  std::vector<at::Tensor> stacks;
  std::vector<at::Tensor> neighbours;
  for (size_t index = 0; index < call.operands.size(); ++index) {
    neighbours.push_back(call.operands[index].tensor);
    if (index + 1 < call.operands.size() && mesh_at(index + 1) == mesh_at(index)) continue;
    const at::Tensor stack = at::stack(std::exchange(neighbours, {}));
    stacks.push_back(redistribute(stack, mesh, Layout::replicated(stack.sizes())));
  }
  return at::cat(stacks);
}

}  // namespace

void run_on_one_mesh(Invocation& call) {
  // A stage that is running cannot reach the others.
  for (const Operand& operand : call.operands) {
    if (operand.impl != nullptr) expect_data_in_stage(*operand.impl);
  }
  const Operand* written = written_operand(call);
  const DeviceMesh& mesh =
      written != nullptr && written->impl != nullptr ? written->impl->mesh() : mesh_of_all(call);
  if (call.info.name == "aten::stack" && std::ranges::all_of(call.operands, can_follow)) {
    call.set_results(stack_numbers(call, mesh));
    return;
  }
  const auto is_elsewhere = [&](const Operand& operand) {
    return operand.impl != nullptr && !operand.impl->mesh().grid().same_grid(mesh.grid());
  };
  for (const Operand& operand : call.operands) {
    const bool follows = can_follow(operand) || (written != nullptr && !operand.is_written);
    if (is_elsewhere(operand) && !follows) call.expect_one_mesh();
  }
  for (Operand& operand : call.operands) {
    operand.local = is_elsewhere(operand)
                        ? redistribute(operand.tensor, mesh, layout_beside(written, operand.tensor))
                        : operand.tensor;
  }
  call.pass_as_they_are();
  call.call_operator();
}

}  // namespace shardwright
