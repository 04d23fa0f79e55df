#include "shardwright/runtime/context/sequence_layers.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shardwright/core/context/exchanges.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/context/regrouping.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/dispatch/foreign_kernel.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

at::Tensor marked_with(const at::Tensor& tensor, std::string_view name,
                       std::vector<Argument> arguments) {
  if (distributed_impl(tensor) == nullptr) return tensor;
  const at::Tensor alias = at::alias(tensor);
  Call call = call_on({alias});
  call.arguments = std::move(arguments);
  Signature signature;
  const FactorDims dims = signature.add_dims(alias.sizes().vec());
  signature.operands = {{dims}};
  signature.results = {{dims}};
  Capture::current()->add({std::string(name), std::move(call), signature, {}, {}, true}, {alias},
                          alias);
  return alias;
}

at::Tensor marked_for_heads(const HeadedTensor& operand, std::string_view name, int64_t groups,
                            int64_t head_count) {
  return marked_with(operand.tensor, name,
                     {{"tokens", int64_t{operand.tokens}},
                      {"heads", int64_t{operand.heads}},
                      {"groups", groups},
                      {"group_size", head_count / groups}});
}

// Any other split over cp gives way.
at::Tensor with_tokens_over_context(const at::Tensor& tensor, size_t token_dim) {
  const DeviceMesh& mesh = expect_distributed(tensor).mesh();
  const Parts context = mesh.context().parts();
  std::vector<DimLayout> dims = layout_of(tensor)->dims();
  for (DimLayout& dim : dims) dim = split_before(dim, context);
  dims[token_dim] = split_further({whole_factor(extent_of(dims[token_dim]))}, context);
  return redistribute(tensor, mesh, Layout::make(std::move(dims)));
}

struct EdgeExchange : torch::autograd::Function<EdgeExchange> {
  struct Saved : torch::CustomClassHolder {
    Saved(Regrouping regrouping, Shape shape)
        : regrouping(std::move(regrouping)), shape(std::move(shape)) {}

    // All ranks take the one head.
    std::vector<Range> heads{{0, 1}};
    Regrouping regrouping;
    Shape shape;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& shard,
                            const c10::intrusive_ptr<Saved>& saved) {
    const PurposeScope purpose({"a convolution under cp"});
    context->saved_data["saved"] = at::IValue::make_capsule(saved);
    return saved->regrouping.start_in(shard, saved->heads)();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& outer) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "a convolution under cp has no second derivative");
    const PurposeScope purpose({"a convolution under cp"});
    const auto capsule = context->saved_data["saved"].toCapsule();
    const auto& saved = static_cast<const Saved&>(*capsule);
    const at::Tensor gradient = at::zeros(saved.shape, outer[0].options());
    saved.regrouping.start_out(outer[0].contiguous(), saved.heads, gradient)();
    return {gradient, {}};
  }
};

}  // namespace

bool has_split_tokens(const at::Tensor& tensor, size_t dim) {
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl == nullptr || impl->mesh().context().size == 1 || impl->is_shape_only()) return false;
  const LayoutRef layout = impl->distribution();
  return !layout->ragged() && tensor.numel() > 0 &&
         includes(parts_of(layout->dims().at(dim)), impl->mesh().context().parts());
}

std::vector<at::Tensor> deal_out_heads(const std::vector<HeadedTensor>& operands, int64_t groups) {
  const HeadedTensor& first = operands.at(0);
  const int64_t head_count = first.tensor.size(first.heads);
  std::vector<at::Tensor> dealt;
  if (Capture::current() != nullptr) {
    for (const HeadedTensor& operand : operands)
      dealt.push_back(marked_for_heads(operand, exchange::kDealOutHeads, groups, head_count));
    return dealt;
  }
  const PurposeScope purpose({"dealing out heads under cp"});
  const DeviceMesh& mesh = expect_distributed(first.tensor).mesh();
  const LayoutRef given = layout_of(first.tensor);
  const auto [by_group, within_group] =
      heads_dealt_out(given->dims()[first.heads], groups, mesh.context().parts());
  for (const auto& [tensor, tokens, heads] : operands) {
    std::vector<DimLayout> dims = Layout::replicated(tensor.sizes())->dims();
    dims[0] = given->dims()[0];
    if (heads >= 0) dims[heads] = by_group;
    if (heads >= 0 && tensor.size(heads) == head_count)
      dims[heads].insert(dims[heads].end(), within_group.begin(), within_group.end());
    dealt.push_back(redistribute(tensor, mesh, Layout::make(std::move(dims))));
  }
  return dealt;
}

at::Tensor shared_by_heads(const at::Tensor& weight) {
  if (!weight.requires_grad() || !at::GradMode::is_enabled() || Capture::current() != nullptr)
    return weight;
  const at::Tensor alias = at::alias(weight);
  alias.register_hook([](const at::Tensor& gradient) {
    const DistributedImpl* impl = distributed_impl(gradient);
    if (impl == nullptr) return gradient;
    const LayoutRef given = impl->distribution();
    std::vector<DimLayout> dims = given->dims();
    for (DimLayout& dim : dims) dim = split_before(dim, impl->mesh().context().parts());
    const LayoutRef whole = Layout::make(std::move(dims));
    const Parts terms = required(without(given->used_parts(), whole->used_parts()));
    return redistribute(gradient, impl->mesh(), whole->with_pending({{ReduceOp::kSum, terms}}));
  });
  return alias;
}

at::Tensor collect_heads(const HeadedTensor& result, int64_t groups) {
  if (Capture::current() != nullptr) {
    return marked_for_heads(result, exchange::kCollectHeads, groups,
                            result.tensor.size(result.heads));
  }
  const PurposeScope purpose({"collecting heads under cp"});
  return with_tokens_over_context(result.tensor, result.tokens);
}

at::Tensor split_over_context(const at::Tensor& tensor, size_t dim) {
  const PurposeScope purpose({"a convolution under cp"});
  return with_tokens_over_context(tensor, dim);
}

std::pair<at::Tensor, int64_t> with_earlier_tokens(const at::Tensor& shard, const DeviceMesh& mesh,
                                                   int64_t length, int64_t reach) {
  const Parts context = mesh.context().parts();
  const Factor tokens = split_further({whole_factor(length)}, context)[0];
  const Range own = with_edge(tokens.bounds, position_in(context, mesh.coordinate()), reach);
  const at::Tensor headed = shard.unsqueeze(2);
  const auto saved = c10::make_intrusive<EdgeExchange::Saved>(
      Regrouping::with_edges(mesh, tokens, reach), headed.sizes().vec());
  return {EdgeExchange::apply(headed, saved).squeeze(2), own.begin};
}

at::Tensor marked(const at::Tensor& tensor, std::string_view name, int tokens, int64_t reach) {
  return marked_with(tensor, name, {{"tokens", int64_t{tokens}}, {"reach", reach}});
}

}  // namespace shardwright
