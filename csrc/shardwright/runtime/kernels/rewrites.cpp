// Operators that PyTorch itself makes of others, but in a way that would gather or fail: they write
// a gradient into whole zeros, or read memory directly. They are caught above autograd.

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include <map>

#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
// An undefined result leaves the call to PyTorch.
using Rewrite = at::Tensor (*)(Arguments);

// They take no memory, and each rank then takes its shard of them.
at::Tensor broadcast_zeros(at::IntArrayRef shape, const at::Tensor& like) {
  return at::zeros({}, like.options()).expand(shape);
}

at::Tensor selected_values_gradient(Arguments arguments) {
  at::Tensor gradient = arguments[0].toTensor();
  at::Tensor indices = arguments[2].toTensor();
  const int64_t dim = arguments[1].toInt();
  const Shape shape = arguments[3].toIntVector();
  if (!arguments[4].toBool() && !shape.empty()) {
    gradient = gradient.unsqueeze(dim);
    indices = indices.unsqueeze(dim);
  }
  return broadcast_zeros(shape, gradient).scatter_add(dim, indices, gradient);
}

at::Tensor gather_gradient(Arguments arguments) {
  if (arguments[4].toBool()) return {};
  const at::Tensor& gradient = arguments[0].toTensor();
  return broadcast_zeros(arguments[1].toTensor().sizes(), gradient)
      .scatter_add(arguments[2].toInt(), arguments[3].toTensor(), gradient);
}

at::Tensor running_extremum_gradient(Arguments arguments) {
  const at::Tensor& gradient = arguments[0].toTensor();
  if (gradient.numel() == 0) return {};
  return broadcast_zeros(gradient.sizes(), gradient)
      .scatter_add(arguments[3].toInt(), arguments[2].toTensor(), gradient);
}

at::Tensor index_select_gradient(Arguments arguments) {
  const at::Tensor& gradient = arguments[0].toTensor();
  return broadcast_zeros(arguments[1].toIntVector(), gradient)
      .index_add(arguments[2].toInt(), arguments[3].toTensor(), gradient);
}

bool is_split_tensor(const c10::IValue& value) {
  return holds_tensor(value) && layout_of(value.toTensor())->is_split();
}

void update_running_statistic(const at::Tensor& running, const at::Tensor& value, double momentum) {
  if (!running.defined()) return;
  // As in PyTorch, autograd does not count this as a change of the statistic.
  running.variable_data()
      .mul_(1 - momentum)
      .add_(value.detach().reshape(running.sizes()), momentum);
}

// Statistics are taken over the whole batch, as in one process.
at::Tensor split_batch_norm(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  if (std::ranges::none_of(arguments, is_split_tensor) || input.dim() < 2 || input.numel() == 0 ||
      !input.is_floating_point())
    return {};
  Shape per_channel(input.dim(), 1);
  per_channel[1] = input.size(1);
  std::array<at::Tensor, 4> given;
  for (size_t index = 0; index < given.size(); ++index) {
    if (!holds_tensor(arguments[index + 1])) continue;
    given.at(index) = arguments[index + 1].toTensor();
    if (given.at(index).numel() != input.size(1)) return {};
  }
  const auto& [weight, bias, running_mean, running_variance] = given;
  const bool trains = arguments[5].toBool();
  if (running_mean.defined() != running_variance.defined() || (!trains && !running_mean.defined()))
    return {};

  Shape others{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) others.push_back(dim);
  const at::Tensor values = input.to(at::toOpMathType(input.scalar_type()));
  // Unlike that of a mean, the gradient of a sum is broadcast without being written out.
  const double count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
  const at::Tensor mean =
      trains ? values.sum(others, true) / count : running_mean.reshape(per_channel);
  const at::Tensor centred = values - mean;
  const at::Tensor variance = trains ? (centred * centred).sum(others, true) / count
                                     : running_variance.reshape(per_channel);
  at::Tensor scale = (variance + arguments[7].toDouble()).rsqrt();
  if (trains) {
    update_running_statistic(running_mean, mean, arguments[6].toDouble());
    update_running_statistic(running_variance, variance * (count / (count - 1)),
                             arguments[6].toDouble());
  }
  if (weight.defined()) scale = scale * weight.reshape(per_channel);
  const at::Tensor scaled = centred * scale;
  return (bias.defined() ? scaled + bias.reshape(per_channel) : scaled).to(input.scalar_type());
}

// Without gradients, PyTorch's own takes a short cut that reads memory directly.
at::Tensor pool_in_one_dim(Arguments arguments) {
  return std::get<0>(at::max_pool1d_with_indices(
      arguments[0].toTensor(), arguments[1].toIntVector(), arguments[2].toIntVector(),
      arguments[3].toIntVector(), arguments[4].toIntVector(), arguments[5].toBool()));
}

const std::map<std::string, Rewrite>& rewrites() {
  static const std::map<std::string, Rewrite> all{
      {"aten::value_selecting_reduction_backward", selected_values_gradient},
      {"aten::gather_backward", gather_gradient},
      {"aten::cummaxmin_backward", running_extremum_gradient},
      {"aten::index_select_backward", index_select_gradient},
      {"aten::batch_norm", split_batch_norm},
      {"aten::max_pool1d", pool_in_one_dim},
  };
  return all;
}

// The arguments whose elements PyTorch's own kernel reads straight from memory.
const std::map<std::string, std::vector<size_t>>& arguments_read_directly() {
  static const std::map<std::string, std::vector<size_t>> all{
      {"aten::tensor_split.tensor_indices_or_sections", {1}},
      {"aten::ctc_loss.Tensor", {2, 3}},
      {"aten::quantile", {0, 1}},
      {"aten::quantile.scalar", {0}},
      {"aten::nanquantile", {0, 1}},
      {"aten::nanquantile.scalar", {0}},
      {"aten::lstm.data", {1}},
      {"aten::gru.data", {1}},
      {"aten::rnn_tanh.data", {1}},
      {"aten::rnn_relu.data", {1}},
      {"aten::_pad_packed_sequence", {1}},
      {"aten::_pack_padded_sequence_backward", {2}},
  };
  return all;
}

}  // namespace

bool is_rewritten_operator(const std::string& full_name) {
  return rewrites().contains(full_name) || arguments_read_directly().contains(full_name);
}

void run_rewritten_operator(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const std::string name = c10::toString(handle.operator_name());
  const size_t count = handle.schema().arguments().size();
  if (const auto rewrite = rewrites().find(name); rewrite != rewrites().end()) {
    if (at::Tensor result = rewrite->second(torch::jit::last(*stack, count)); result.defined()) {
      torch::jit::drop(*stack, count);
      stack->emplace_back(std::move(result));
      return;
    }
  } else {
    for (const size_t index : arguments_read_directly().at(name)) {
      at::Tensor& tensor = torch::jit::peek(*stack, index, count).toTensor();
      const DistributedImpl* impl = distributed_impl(tensor);
      if (impl != nullptr)
        tensor = to_local(tensor, impl->mesh(), Layout::replicated(tensor.sizes()));
    }
  }
  handle.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

}  // namespace shardwright
