// Ranks outside a tensor's mesh, as those of a pipeline's other stages are.

#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {

bool run_for_audience(Invocation& call) {
  const DeviceMesh* audience = call.mesh().audience();
  if (audience == nullptr || call.info.writes || !call.needs_data()) return false;
  for (Operand& operand : call.operands) {
    operand.local =
        operand.impl == nullptr
            ? operand.tensor
            : redistribute(operand.tensor, *audience, Layout::replicated(operand.tensor.sizes()));
  }
  call.pass_as_they_are();
  call.call_operator();
  return true;
}

// An optimizer makes such calls for every parameter, and PyTorch's meta kernels are slow.
bool skip_write(Invocation& call) {
  const OperatorInfo& info = call.info;
  if (!info.writes || info.is_random || info.has_out_argument || !info.is_builtin ||
      info.kind == OperatorInfo::Kind::kInPlaceView || info.returned_argument != std::vector{0} ||
      call.operands[0].impl == nullptr || call.operands[0].argument != 0) {
    return false;
  }
  call.set_results(at::Tensor(call.operands[0].tensor));
  return true;
}

}  // namespace shardwright
