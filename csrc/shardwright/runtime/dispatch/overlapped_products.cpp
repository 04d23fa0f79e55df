#include "shardwright/runtime/dispatch/overlapped_products.h"

#include <ATen/Functions.h>

#include "shardwright/runtime/tensor/overlap.h"

namespace shardwright {
namespace {

// `result` and `left` are (outer, rows, columns).
void multiply_rows(at::Tensor result, const at::Tensor& left, const at::Tensor& right) {
  if (left.size(0) > 1) {
    at::bmm_out(result, left, right.expand({left.size(0), -1, -1}));
    return;
  }
  at::Tensor matrix = result[0];
  at::mm_out(matrix, left[0], right);
}

// Whether it is the whole that is arriving, with all but its last dimension as the rows.
bool is_matrix_of(const at::Tensor& matrix, const PendingGather& pending_gather) {
  const at::Tensor& whole = pending_gather.whole();
  return matrix.is_contiguous() && matrix.storage_offset() == 0 &&
         matrix.numel() == whole.numel() && matrix.size(1) == whole.size(-1) &&
         matrix.dtype() == whole.dtype();
}

at::Tensor multiply_arriving(PendingGather& pending_gather, const at::Tensor& left,
                             const at::Tensor& right) {
  at::Tensor result = at::empty({left.size(0), right.size(1)}, left.options());
  pending_gather.consume([&](int64_t member, const at::Tensor& rows) {
    multiply_rows(pending_gather.pieces().rows_of(result, right.size(1), member), rows, right);
  });
  return result;
}

// A weight's gradient: the rows that arrive are those that the product sums over.
at::Tensor multiply_transposed(PendingGather& pending_gather, const at::Tensor& left,
                               const at::Tensor& right) {
  const at::ScalarType type = left.scalar_type();
  const at::Tensor total = at::zeros({left.size(0), right.size(1)},
                                     left.options().dtype(at::promote_types(type, at::kFloat)));
  pending_gather.consume([&](int64_t member, const at::Tensor& rows) {
    const at::Tensor first = rows.flatten(0, 1).t();
    const at::Tensor second =
        pending_gather.pieces().rows_of(right, right.size(1), member).flatten(0, 1);
    total.scalar_type() == type ? total.addmm_(first, second) : total.add_(first.mm(second));
  });
  return total.to(type);
}

at::Tensor multiply_leaving(PendingReduceScatter& pending_reduce_scatter, const at::Tensor& left,
                            const at::Tensor& right) {
  at::Tensor result = at::empty({left.size(0), right.size(1)}, left.options());
  const at::Tensor dense = left.contiguous();
  pending_reduce_scatter.produce(result, [&](int64_t member, const at::Tensor& rows) {
    multiply_rows(rows, pending_reduce_scatter.pieces().rows_of(dense, left.size(1), member),
                  right);
  });
  return result;
}

// Only global facts may decide, because all ranks must start the same rounds.
bool is_wished(const PendingReduceScatter& pending_reduce_scatter, const Layout& product) {
  const Layout& expected = *pending_reduce_scatter.move().from();
  return !product.is_split() && product.pending() == expected.pending() &&
         product.shape().back() == expected.shape().back() &&
         element_count(product.shape()) == element_count(expected.shape());
}

at::Tensor overlapped_product(Invocation& call, const Decision& decision) {
  const bool has_bias = call.operands.size() == 3;
  const Operand& left = call.operands[has_bias ? 1 : 0];
  const Operand& right = call.operands.back();
  if (!decision.has_rule || decision.flat || call.is_shape_only() || left.impl == nullptr ||
      !left.local.is_floating_point() || left.local.dtype() != right.local.dtype() ||
      std::ranges::any_of(decision.inputs,
                          [](const auto& input) { return input.move != nullptr; })) {
    return {};
  }
  const Layout& layout = *decision.outputs[0].layout;
  auto* const pending_gather = dynamic_cast<PendingGather*>(left.impl->pending_shard());
  if (pending_gather == nullptr) {
    call.await_operands();
    PendingReduceScatter* const pending_reduce_scatter = PendingReduceScatter::open();
    const bool leaves = pending_reduce_scatter != nullptr && !has_bias &&
                        is_wished(*pending_reduce_scatter, layout);
    return leaves ? multiply_leaving(*pending_reduce_scatter, left.local, right.local)
                  : at::Tensor();
  }
  if (!has_bias && is_matrix_of(left.local.t(), *pending_gather) && right.local.is_contiguous())
    return multiply_transposed(*pending_gather, left.local, right.local);
  if (!is_matrix_of(left.local, *pending_gather)) return {};
  if (!has_bias) return multiply_arriving(*pending_gather, left.local, right.local);
  const at::Tensor& bias = call.operands[0].local;
  const bool is_usual = layout.pending().empty() && bias.dtype() == left.local.dtype() &&
                        call.argument("alpha").toScalar().equal(1) &&
                        call.argument("beta").toScalar().equal(1);
  return is_usual ? multiply_arriving(*pending_gather, left.local, right.local).add_(bias)
                  : at::Tensor();
}

}  // namespace

bool run_overlapped(Invocation& call, const Decision& decision) {
  if (call.is_arriving() || PendingReduceScatter::open() != nullptr) {
    if (at::Tensor result = overlapped_product(call, decision); result.defined()) {
      call.set_results(std::move(result));
      return true;
    }
  }
  call.await_operands();
  return false;
}

}  // namespace shardwright
