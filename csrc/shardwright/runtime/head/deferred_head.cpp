#include "shardwright/runtime/head/deferred_head.h"

#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/head/deferred_scores.h"
#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/tensor/aliases.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

// Takes this rank's operands, and gives the distributed logits.
struct DeferredProduct : torch::autograd::Function<DeferredProduct> {
  struct Saved : torch::CustomClassHolder {
    std::shared_ptr<HeadGradients> gradients;
    LayoutRef layout;
    const DeviceMesh* mesh = nullptr;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                            const std::shared_ptr<HeadCall>& call, const LayoutRef& layout,
                            const DeviceMesh* mesh) {
    auto saved = c10::make_intrusive<Saved>();
    saved->gradients = call->gradients;
    saved->layout = layout;
    saved->mesh = mesh;
    context->saved_data["head"] = at::IValue::make_capsule(std::move(saved));
    context->save_for_backward({hidden, weight, bias.value_or(at::Tensor())});
    context->set_materialize_grads(false);
    return DeferredScores::begin(call, layout, *mesh);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& outer) {
    const auto capsule = context->saved_data["head"].toCapsule();
    const auto& saved = static_cast<const Saved&>(*capsule);
    const torch::autograd::variable_list tensors = context->get_saved_variables();
    const HeadTiles::Operands operands{tensors[0], {tensors[1].t(), tensors[2]}};
    const std::array is_wanted{context->needs_input_grad(0), context->needs_input_grad(1),
                               tensors[2].defined() && context->needs_input_grad(2)};
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::array<at::Tensor, 3> results;
    if (const std::vector<ScoreGradient> posted = saved.gradients->take(); !posted.empty())
      results = saved.gradients->tiles.backward(operands, posted, is_wanted);
    saved.gradients->tiles.forget_parked();
    if (outer[0].defined()) {
      const at::Tensor read = to_local(outer[0], *saved.mesh, saved.layout);
      const auto add = [](at::Tensor& sum, const at::Tensor& term) {
        sum = sum.defined() ? sum.add_(term) : term;
      };
      if (is_wanted[0]) add(results[0], read.mm(operands.weights.weight));
      if (is_wanted[1]) add(results[1], read.t().mm(operands.hidden));
      if (is_wanted[2]) add(results[2], read.sum(0));
    }
    return {results[0], results[1].defined() ? results[1].t() : results[1], results[2], {}, {}, {}};
  }
};

at::Tensor as_autocast_would(const at::Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  const bool casts = at::autocast::is_autocast_available(device) &&
                     at::autocast::is_autocast_enabled(device) && tensor.is_floating_point() &&
                     tensor.scalar_type() != at::kDouble;
  return casts ? tensor.to(at::autocast::get_autocast_dtype(device)) : tensor;
}

// Only global facts may decide, since the losses' collectives follow from it.
bool has_whole_logits(const Decision& decision) {
  if (!decision.has_rule || decision.flat) return false;
  const Layout& logits = *decision.outputs[0].layout;
  const DimLayout& classes = logits.dims()[1];
  const auto is_settled = [](const auto& input) { return input.to->pending().empty(); };
  if (!logits.pending().empty() || classes.size() != 1 ||
      !std::ranges::all_of(decision.inputs, is_settled)) {
    return false;
  }
  return std::ranges::min(classes[0].is_split() ? sizes_of(classes[0]) : Shape{classes[0].extent}) >
         1;
}

}  // namespace

at::Tensor deferred_linear(const at::Tensor& hidden, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias, const DeviceMesh& mesh,
                           int64_t most_rows, const TileCompiler& compiler) {
  if (Capture::current() != nullptr || is_checking() || !mesh.is_member() || hidden.dim() < 2 ||
      hidden.numel() == 0 || hidden.size(-1) != weight.size(1) || !hidden.is_floating_point()) {
    return at::linear(hidden, weight, bias);
  }
  const at::Tensor rows = as_autocast_would(replicated_alias(hidden, mesh)).flatten(0, -2);
  const at::Tensor matrix = as_autocast_would(weight);
  const at::Tensor shift = bias ? as_autocast_would(*bias) : at::Tensor();
  if (distributed_impl(rows) == nullptr || rows.dtype() != matrix.dtype() ||
      (bias && (shift.dtype() != rows.dtype() || shift.dim() != 1))) {
    return at::linear(hidden, weight, bias);
  }
  torch::jit::Stack stack{rows, matrix.t()};
  if (bias) stack = {shift, rows, stack[1], 1, 1};
  const Invocation product(info_of(c10::Dispatcher::singleton().findSchemaOrThrow(
                               bias ? "aten::addmm" : "aten::mm", "")),
                           stack);
  if (product.is_shape_only() || rows.is_meta() || !product.has_one_mesh())
    return at::linear(hidden, weight, bias);
  const std::shared_ptr<const Decision> decision = decide(product);
  if (!has_whole_logits(*decision)) return at::linear(hidden, weight, bias);

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const PurposeScope purpose({product.info.name});
  const size_t first = bias ? 1 : 0;
  const at::Tensor own_rows = local_operand(product, *decision, first);
  const at::Tensor own_matrix = local_operand(product, *decision, first + 1);
  const at::Tensor own_shift = bias ? local_operand(product, *decision, 0) : at::Tensor();
  const LayoutRef& layout = decision->outputs[0].layout;
  const auto call = std::make_shared<HeadCall>();
  call->hidden = own_rows.variable_data().clone(at::MemoryFormat::Contiguous);
  call->weights = HeadWeights::of(own_matrix.detach().t(), own_shift,
                                  !matrix.is_same(weight) && (!bias || !shift.is_same(*bias)));
  call->row_count = rows.size(0);
  call->classes = layout->dims()[1][0];
  call->own_classes = call->classes.held_at(product.mesh().coordinate());
  const bool parks = at::GradMode::is_enabled() && weight.requires_grad();
  call->gradients =
      std::make_shared<HeadGradients>(HeadTiles(call->operands(), most_rows, parks, compiler));
  const at::Tensor logits =
      DeferredProduct::apply(own_rows, own_matrix, bias ? std::optional(own_shift) : std::nullopt,
                             call, layout, &product.mesh());
  call->gradients->node = logits.grad_fn().get();
  Shape sizes = hidden.sizes().vec();
  sizes.back() = weight.size(0);
  return at::_unsafe_view(logits, sizes);
}

}  // namespace shardwright
