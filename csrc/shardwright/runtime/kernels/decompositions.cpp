// Operators whose rules need a dimension whole. Where it is split, they are put together from
// operators that reduce over shards, so that only statistics travel.

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/WrapDimUtilsMulti.h>

#include <cmath>
#include <map>

#include "shardwright/runtime/dispatch/gradient_layouts.h"
#include "shardwright/runtime/kernels/kernels.h"

namespace shardwright {
namespace {

// The first operand, and the dimensions that the call reduces.
struct Reduction {
  at::Tensor input;
  at::ScalarType type;
  Shape dims;
  bool keeps_dims = false;

  at::Tensor finished(const at::Tensor& result) const {
    return (keeps_dims ? result : result.squeeze(dims)).to(type);
  }
};

// Nothing, unless a real tensor is split along one of those dimensions.
std::optional<Reduction> split_reduction(Invocation& call) {
  const Operand& operand = call.operands[0];
  if (!operand.layout || !operand.tensor.is_floating_point() || operand.tensor.numel() == 0)
    return std::nullopt;
  const c10::IValue& listed = call.argument("dim");
  Shape dims = listed.isNone()  ? Shape{}
               : listed.isInt() ? Shape{listed.toInt()}
                                : listed.toIntVector();
  const auto is_listed = at::dim_list_to_bitset(dims, operand.tensor.dim());
  const bool takes_all = dims.empty();
  dims.clear();
  bool is_split_there = false;
  for (int64_t dim = 0; dim < operand.tensor.dim(); ++dim) {
    if (!takes_all && !is_listed[dim]) continue;
    dims.push_back(dim);
    const std::optional<Ragged>& ragged = operand.layout->ragged();
    is_split_there = is_split_there || is_split(operand.layout->dims()[dim]) ||
                     (ragged && dim < ragged->dim_count);
  }
  if (!is_split_there) return std::nullopt;
  const at::ScalarType type = operand.tensor.scalar_type();
  const bool keeps_dims = !call.index_of("keepdim") || call.argument("keepdim").toBool();
  return Reduction{operand.tensor.to(at::toOpMathType(type)), type, std::move(dims), keeps_dims};
}

template <bool kTakesRoot, bool kGivesMean>
bool deviation(Invocation& call) {
  const std::optional<Reduction> reduction = split_reduction(call);
  if (!reduction) return false;
  const at::Tensor mean = reduction->input.mean(reduction->dims, true);
  const int64_t count = reduction->input.numel() / mean.numel();
  const double correction =
      call.argument("correction").toOptional<at::Scalar>().value_or(1).toDouble();
  // With no degree of freedom left, the division must come after the sum.
  const double freedom = static_cast<double>(count) - correction;
  if (freedom <= 0) return false;
  const at::Tensor variance =
      (reduction->input - mean).square_().sum(reduction->dims, true) / freedom;
  const at::Tensor result = reduction->finished(kTakesRoot ? variance.sqrt() : variance);
  if (kGivesMean) {
    call.set_results(result, reduction->finished(mean));
  } else {
    call.set_results(result);
  }
  return true;
}

bool log_sum_exp(Invocation& call) {
  const std::optional<Reduction> reduction = split_reduction(call);
  if (!reduction) return false;
  const at::Tensor peak = at::nan_to_num(reduction->input.amax(reduction->dims, true), 0, 0, 0);
  call.set_results(reduction->finished(
      (reduction->input - peak).exp_().sum(reduction->dims, true).log() + peak));
  return true;
}

bool norm_of_any_order(Invocation& call) {
  const double order = call.argument("ord").toScalar().toDouble();
  const bool can_stay_pending = order == 0 || order == 1 || order == 2 || order == INFINITY;
  const std::optional<Reduction> reduction =
      can_stay_pending || !call.argument("dtype").isNone() ? std::nullopt : split_reduction(call);
  if (!reduction) return false;
  const at::Tensor sizes = reduction->input.abs();
  call.set_results(reduction->finished(
      std::isinf(order) ? sizes.amin(reduction->dims, true)
                        : sizes.pow_(order).sum(reduction->dims, true).pow(1 / order)));
  return true;
}

// The older name of the same norm, which PyTorch's own operators still use.
bool legacy_norm(Invocation& call) {
  const Shape dims = call.index_of("dim") ? call.argument("dim").toIntVector() : Shape{};
  call.set_results(at::linalg_vector_norm(
      call.operands[0].tensor, call.argument("p").toOptional<at::Scalar>().value_or(2), dims,
      call.index_of("keepdim") && call.argument("keepdim").toBool()));
  return true;
}

bool are_equal(Invocation& call) {
  const at::Tensor& first = call.operands[0].tensor;
  const at::Tensor& second = call.operands[1].tensor;
  call.set_results(first.sizes() == second.sizes() && (first == second).all().item<bool>());
  return true;
}

template <bool kZeroesMaskedRows>
bool softmax(Invocation& call) {
  std::optional<Reduction> reduction = split_reduction(call);
  if (!reduction || (kZeroesMaskedRows && !call.argument("dtype").isNone())) return false;
  if (!kZeroesMaskedRows && call.argument("half_to_float").toBool()) reduction->type = at::kFloat;
  const at::Tensor peak = reduction->input.amax(reduction->dims, true);
  const at::Tensor terms = (reduction->input - peak).exp_();
  terms.div_(terms.sum(reduction->dims, true));
  if (kZeroesMaskedRows) terms.masked_fill_(peak == -INFINITY, 0);
  call.set_results(reduction->finished(terms));
  return true;
}

bool softmax_gradient(Invocation& call) {
  const at::Tensor& output = call.operands[1].tensor;
  const LayoutRef& layout = call.operands[1].layout;
  if (!layout || output.dim() == 0) return false;
  const int64_t dim = at::maybe_wrap_dim(call.argument("dim").toInt(), output.dim());
  if (!is_split(layout->dims()[dim])) return false;
  const at::Tensor products =
      call.operands[0].tensor.to(at::toOpMathType(output.scalar_type())) * output;
  call.set_results((products - output * products.sum(dim, true))
                       .to(call.argument("input_dtype").toScalarType()));
  return true;
}

// The gradient of indexing is added into fresh whole zeros, which would gather it.
bool put_into_fresh_zeros(Invocation& call) {
  const Operand& target = call.operands[0];
  if (!call.argument("unsafe").toBool() || target.impl == nullptr || target.layout ||
      target.impl->alias_group_if_any() != nullptr)
    return false;
  const at::Tensor result =
      at::index_put(target.tensor, call.argument("indices").toOptionalTensorList(),
                    call.operands.back().tensor, call.argument("accumulate").toBool());
  target.impl->rebind(expect_distributed(result));
  call.set_results(target.tensor);
  return true;
}

}  // namespace

Decomposition find_decomposition(const std::string& full_name) {
  static const std::map<std::string, Decomposition> decompositions{
      {"aten::var.correction", deviation<false, false>},
      {"aten::std.correction", deviation<true, false>},
      {"aten::var_mean.correction", deviation<false, true>},
      {"aten::std_mean.correction", deviation<true, true>},
      {"aten::logsumexp", log_sum_exp},
      {"aten::linalg_vector_norm", norm_of_any_order},
      {"aten::norm.Scalar", legacy_norm},
      {"aten::norm.ScalarOpt_dim", legacy_norm},
      {"aten::equal", are_equal},
      {"aten::_softmax", softmax<false>},
      {"aten::_safe_softmax", softmax<true>},
      {"aten::_softmax_backward_data", softmax_gradient},
      {"aten::slice_backward", slice_gradient_in_segments},
      {"aten::_index_put_impl_", put_into_fresh_zeros},
  };
  const auto found = decompositions.find(full_name);
  return found != decompositions.end() ? found->second : nullptr;
}

}  // namespace shardwright
