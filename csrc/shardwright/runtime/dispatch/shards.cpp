#include "shardwright/runtime/dispatch/shards.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shardwright/runtime/kernels/random.h"

namespace shardwright {
namespace {

// Copies no more of a broadcast block than the rows that the range touches.
at::Tensor flat_range_of(const at::Tensor& block, Range range) {
  if (range.size() == 0) return at::empty({0}, block.options());
  const int64_t row_size = block.numel() / block.size(0);
  const int64_t first = range.begin / row_size;
  const int64_t end = (range.end + row_size - 1) / row_size;
  const Range within{range.begin - first * row_size, range.end - first * row_size};
  if (end == first + 1 && block.dim() > 1) return flat_range_of(block[first], within);
  return block.slice(0, first, end).reshape(-1).slice(0, within.begin, within.end);
}

void run_kernel(Invocation& call, const Decision& decision) {
  if (call.info.kernel != nullptr && decision.has_rule) {
    call.info.kernel(call, decision);
  } else if (call.info.is_random) {
    run_with_agreed_seed(call);
  } else {
    call.call_operator();
  }
}

// An accelerator ends the process on a bad index, and the backward pass repeats indices that the
// forward pass has accepted. Neither is worth a collective.
bool must_share_errors(const Invocation& call, const Decision& decision) {
  if (decision.refusal_parts.empty() || call.is_shape_only() || call.operands[0].local.is_meta())
    return false;
  return !decision.refuses_integers ||
         (call.mesh().device().is_cpu() && torch::autograd::get_current_graph_task_id() == -1);
}

// The first letter is the kind of error.
std::string describe_error(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  const char* kind = dynamic_cast<const c10::IndexError*>(own) != nullptr    ? "I"
                     : dynamic_cast<const c10::LinAlgError*>(own) != nullptr ? "L"
                                                                             : "R";
  return std::string(kind) + (own != nullptr ? own->what_without_backtrace() : error.what());
}

}  // namespace

void flatten_operands(Invocation& call, const Decision& decision) {
  const Coordinate& coordinate = call.mesh().coordinate();
  const bool reduces = !decision.outputs[0].layout->ragged();
  for (size_t index = 0; index < call.operands.size(); ++index) {
    Operand& operand = call.operands[index];
    if (operand.tensor.dim() == 0) continue;
    if (!decision.inputs[index].to->ragged()) {
      operand.local = flat_range_of(operand.local.expand(decision.flat->block_shape(coordinate)),
                                    decision.flat->ragged_range(coordinate));
    }
    if (!reduces) continue;
    // As many dimensions as the tensor has, so that `dim` and `keepdim` keep their meaning.
    Shape shape(decision.flat->shape().size(), 1);
    shape.back() = operand.local.numel();
    operand.local = operand.local.view(shape);
  }
}

void run_on_shards(Invocation& call, const Decision& decision) {
  if (!must_share_errors(call, decision)) {
    run_kernel(call, decision);
    return;
  }
  std::string problem;
  try {
    run_kernel(call, decision);
  } catch (const c10::DistError&) {
    throw;
  } catch (const std::exception& error) {
    problem = describe_error(error);
  }
  const DeviceMesh& mesh = call.mesh();
  const Group& group = mesh.group_along(decision.refusal_parts);
  const at::Tensor has_failed =
      at::full({1}, !problem.empty(), at::dtype(at::kBool).device(mesh.device()));
  if (!group.all_reduce(has_failed, ReduceOp::kAny).item<bool>()) return;
  const std::vector<std::string> problems = group.gather_texts(problem, mesh.device());
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  const std::string message = first->substr(1) + " (in the shard of rank " +
                              std::to_string(group.ranks()[first - problems.begin()]) + ")";
  TORCH_CHECK_INDEX(first->front() != 'I', message);
  TORCH_CHECK_LINALG(first->front() != 'L', message);
  TORCH_CHECK(false, message);
}

}  // namespace shardwright
