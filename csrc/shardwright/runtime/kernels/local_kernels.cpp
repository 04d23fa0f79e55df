#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <cmath>
#include <map>

#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/kernels/random.h"

namespace shardwright {
namespace {

const at::Tensor& first_shard(const Invocation& call) { return call.operands[0].local; }

// `squeeze` would also drop a dimension that is 1 only on this rank.
void view_as_decided(Invocation& call, const Decision& decision) {
  call.set_results(first_shard(call).view(decision.outputs[0].local_sizes));
}

// `split` cannot cut an empty shard into several pieces.
void split_as_decided(Invocation& call, const Decision& decision) {
  const int64_t dim = at::maybe_wrap_dim(call.argument("dim").toInt(), first_shard(call).dim());
  Shape sizes;
  for (const Decision::Output& output : decision.outputs) sizes.push_back(output.local_sizes[dim]);
  call.set_results(first_shard(call).split_with_sizes(sizes, dim));
}

void new_empty_strided(Invocation& call, const Decision& decision) {
  call.argument("stride") = decision.outputs[0].local_strides;
  call.call_operator();
}

// A mean is the shard's own, weighted by its share of the elements. Taking the sum first could
// overflow in half precision.
void weigh_by_share(Invocation& call, double local_count, double global_count) {
  call.call_operator();
  const at::Tensor& result = call.slot(0).toTensor();
  if (local_count == global_count) return;
  if (local_count == 0) {
    result.zero_();
  } else {
    result.mul_(local_count / global_count);
  }
}

double per_result(int64_t input_count, const Shape& result) {
  return static_cast<double>(input_count) /
         static_cast<double>(std::max<int64_t>(element_count(result), 1));
}

void mean(Invocation& call, const Decision& decision) {
  const Decision::Output& output = decision.outputs[0];
  weigh_by_share(call, per_result(first_shard(call).numel(), output.local_sizes),
                 per_result(call.operands[0].tensor.numel(), output.layout->shape()));
}

// For the loss and its backward pass.
void elementwise_loss(Invocation& call, const Decision& /*decision*/) {
  if (call.argument("reduction").toInt() != at::Reduction::Mean) {
    call.call_operator();
    return;
  }
  Shape local;
  Shape global;
  for (const Operand& operand : call.operands) {
    local = broadcast_shapes(std::move(local), operand.local.sizes());
    global = broadcast_shapes(std::move(global), operand.tensor.sizes());
  }
  weigh_by_share(call, static_cast<double>(element_count(local)),
                 static_cast<double>(element_count(global)));
}

at::Scalar extreme_value(at::ScalarType type, bool highest) {
  if (at::isFloatingType(type)) return highest ? INFINITY : -INFINITY;
  if (type == at::kBool) return highest;
  if (type == at::kByte) return highest ? UINT8_MAX : 0;
  const auto most = static_cast<int64_t>((uint64_t{1} << (8 * c10::elementSize(type) - 1)) - 1);
  return highest ? most : -most - 1;
}

// An empty shard contributes the value that every other beats.
template <bool kIsMinimum>
void extremum(Invocation& call, const Decision& decision) {
  const at::Tensor& shard = first_shard(call);
  if (shard.numel() > 0) {
    call.call_operator();
    return;
  }
  call.set_results(at::full(decision.outputs[0].local_sizes,
                            extreme_value(shard.scalar_type(), kIsMinimum), shard.options()));
}

// The infinity norm refuses an empty shard, whose share is zero in any order that we split.
void vector_norm(Invocation& call, const Decision& /*decision*/) {
  if (first_shard(call).numel() == 0) call.argument("ord") = 2;
  call.call_operator();
}

}  // namespace

LocalKernel find_local_kernel(const std::string& name, const std::string& overload) {
  static const std::map<std::string, LocalKernel> kernels{
      {"_reshape_alias.", view_as_decided},
      {"squeeze.", view_as_decided},
      {"squeeze.dim", view_as_decided},
      {"squeeze.dims", view_as_decided},
      {"split.Tensor", split_as_decided},
      {"split_with_sizes.", split_as_decided},
      {"new_empty_strided.", new_empty_strided},
      {"mean.", mean},
      {"mean.dim", mean},
      {"mse_loss.", elementwise_loss},
      {"mse_loss_backward.", elementwise_loss},
      {"smooth_l1_loss.", elementwise_loss},
      {"smooth_l1_loss_backward.", elementwise_loss},
      {"huber_loss.", elementwise_loss},
      {"huber_loss_backward.", elementwise_loss},
      {"soft_margin_loss.", elementwise_loss},
      {"soft_margin_loss_backward.", elementwise_loss},
      {"binary_cross_entropy.", elementwise_loss},
      {"binary_cross_entropy_backward.", elementwise_loss},
      {"binary_cross_entropy_with_logits.", elementwise_loss},
      {"max.", extremum<false>},
      {"amax.", extremum<false>},
      {"min.", extremum<true>},
      {"amin.", extremum<true>},
      {"linalg_vector_norm.", vector_norm},
  };
  const auto found = kernels.find(name + "." + overload);
  return found != kernels.end() ? found->second : find_random_kernel(name + "." + overload);
}

}  // namespace shardwright
