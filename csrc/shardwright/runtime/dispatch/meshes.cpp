// Operands on different meshes. Single numbers follow the others, so that the norms of parameters
// on several meshes can be joined, and the result applied to each.

#include <set>

#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

bool can_follow(const Operand& operand) { return operand.tensor.dim() == 0 && !operand.is_written; }

const DeviceMesh& mesh_of_all(const Invocation& call) {
  std::set<int> ranks;
  for (const Operand& operand : call.operands) {
    if (operand.impl == nullptr) continue;
    if (!can_follow(operand)) return operand.impl->mesh();
    // A sub-mesh is another one on each rank, and its root the same.
    const std::vector<int>& own = operand.impl->mesh().root().grid().ranks();
    ranks.insert(own.begin(), own.end());
  }
  return DeviceMesh::get(call.mesh().communicator(),
                         Mesh({static_cast<int>(ranks.size())}, {ranks.begin(), ranks.end()}),
                         call.mesh().device());
}

}  // namespace

void run_on_one_mesh(Invocation& call) {
  const DeviceMesh& mesh = mesh_of_all(call);
  const auto is_elsewhere = [&](const Operand& operand) {
    return operand.impl != nullptr && !operand.impl->mesh().grid().same_grid(mesh.grid());
  };
  for (const Operand& operand : call.operands) {
    if (is_elsewhere(operand) && !can_follow(operand)) call.expect_one_mesh();
  }
  for (Operand& operand : call.operands) {
    operand.local = is_elsewhere(operand)
                        ? redistribute(operand.tensor, mesh, Layout::replicated({}))
                        : operand.tensor;
  }
  call.pass_as_they_are();
  call.call_operator();
}

}  // namespace shardwright
