#include "shardwright/runtime/comm/combine.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

namespace shardwright {
namespace {

// Scaled by the largest share, so that squares neither overflow nor vanish.
at::Tensor combine_norms(const at::Tensor& stack) {
  const at::Tensor largest = stack.abs().amax(0);
  const at::Tensor scale = at::where(largest.isfinite() & (largest > 0), largest, 1);
  const at::Tensor shares = stack / scale;
  const at::Tensor squares = (shares * shares.abs()).sum(0);
  return at::copysign(squares.abs().sqrt() * scale, squares);
}

}  // namespace

at::Tensor combine_stack(const at::Tensor& stack, ReduceOp reduce) {
  switch (reduce) {
    case ReduceOp::kMax:
      return stack.amax(0);
    case ReduceOp::kMin:
      return stack.amin(0);
    case ReduceOp::kProduct:
      return stack.prod(0, false, stack.scalar_type());
    case ReduceOp::kAll:
      return stack.all(0).to(stack.scalar_type());
    case ReduceOp::kAny:
      return stack.any(0).to(stack.scalar_type());
    case ReduceOp::kNorm:
      return combine_norms(stack);
    default:
      return stack.sum(0, false, stack.scalar_type());
  }
}

void combine_into(at::Tensor& total, const at::Tensor& share, ReduceOp reduce) {
  switch (reduce) {
    case ReduceOp::kMax:
      at::maximum_out(total, total, share);
      return;
    case ReduceOp::kMin:
      at::minimum_out(total, total, share);
      return;
    case ReduceOp::kProduct:
      total.mul_(share);
      return;
    case ReduceOp::kAll:
      total.logical_and_(share);
      return;
    case ReduceOp::kAny:
      total.logical_or_(share);
      return;
    case ReduceOp::kNorm:
      total.copy_(combine_norms(at::stack({total, share})));
      return;
    default:
      total.add_(share);
  }
}

at::Tensor finish_reduction(at::Tensor total, ReduceOp reduce, int64_t share_count) {
  if (reduce != ReduceOp::kAverage) return total;
  return at::isIntegralType(total.scalar_type(), true) ? total.div_(share_count, "trunc")
                                                       : total.div_(share_count);
}

}  // namespace shardwright
