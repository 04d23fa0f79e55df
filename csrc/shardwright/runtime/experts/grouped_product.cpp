#include "shardwright/runtime/experts/grouped_product.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

namespace shardwright {
namespace {

// PyTorch's kernel takes few types, and only what is aligned.
bool suits_grouped_kernel(const at::Tensor& rows, const at::Tensor& matrices) {
  constexpr int64_t kAlignment = 16;
  const auto is_aligned = [&](const at::Tensor& tensor) {
    return tensor.numel() > 0 && tensor.size(-1) * tensor.element_size() % kAlignment == 0 &&
           tensor.storage_offset() * tensor.element_size() % kAlignment == 0;
  };
  const bool has_type =
      rows.is_cpu() ? rows.scalar_type() != at::kDouble : rows.scalar_type() == at::kBFloat16;
  return has_type && is_aligned(rows) && is_aligned(matrices);
}

// PyTorch's own derivative gives transposed matrices a gradient in the other memory order, which
// then takes a slow copy of the weights' size.
struct GroupedProduct : torch::autograd::Function<GroupedProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& matrices, const at::Tensor& ends) {
    context->save_for_backward({matrices.requires_grad() ? rows : at::Tensor(),
                                rows.requires_grad() ? matrices : at::Tensor(), ends});
    context->saved_data["is_transposed"] = matrices.stride(-1) != 1;
    return at::_grouped_mm(rows, matrices, ends);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const auto& [rows, matrices, ends] = std::tie(saved[0], saved[1], saved[2]);
    const at::Tensor gradient = gradients[0].contiguous();
    torch::autograd::variable_list results(3);
    if (context->needs_input_grad(0)) results[0] = at::_grouped_mm(gradient, matrices.mT(), ends);
    if (context->needs_input_grad(1)) {
      results[1] = context->saved_data["is_transposed"].toBool()
                       ? at::_grouped_mm(gradient.mT(), rows, ends).mT()
                       : at::_grouped_mm(rows.mT(), gradient, ends);
    }
    return results;
  }
};

at::Tensor products(const at::Tensor& rows, const at::Tensor& matrices, const Shape& counts) {
  if (suits_grouped_kernel(rows, matrices))
    return GroupedProduct::apply(
        rows.contiguous(), matrices,
        at::tensor(counts).cumsum(0, at::kInt).to(rows.device(), at::kInt, /*non_blocking=*/true));
  // A rank without experts must still reach the exchanges of the backward pass.
  if (counts.empty()) return rows.mm(matrices.sum(0));
  std::vector<at::Tensor> results = rows.split_with_sizes(counts);
  const std::vector<at::Tensor> each = matrices.unbind();
  for (size_t index = 0; index < results.size(); ++index)
    results[index] = results[index].mm(each[index]);
  return at::cat(results);
}

}  // namespace

at::Tensor grouped_product(const at::Tensor& rows, const at::Tensor& matrices,
                           const at::Tensor& biases, const Shape& counts) {
  at::Tensor result = products(rows.to(matrices.scalar_type()), matrices, counts);
  if (!biases.defined()) return result;
  return result + biases.to(result.scalar_type())
                      .repeat_interleave(
                          at::tensor(counts).to(rows.device(), at::kLong, /*non_blocking=*/true), 0,
                          rows.size(0));
}

}  // namespace shardwright
