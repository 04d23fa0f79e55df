#include "shardwright/runtime/dispatch/gradient_layouts.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/function.h>

#include "shardwright/runtime/tensor/convert.h"

namespace shardwright {
namespace {

using torch::autograd::variable_list;

// What is pending over other ranks may stay so, and join other gradients first.
std::vector<Pending> pending_besides(const Layout& gradient, const Parts& parts) {
  std::vector<Pending> kept = gradient.pending();
  for (Pending& pending : kept) pending.parts = without(pending.parts, parts).value_or(Parts{});
  return kept;
}

at::Tensor zeros_in(const LayoutRef& layout, const DeviceMesh& mesh, const at::Tensor& like) {
  return from_local(
      at::zeros(layout->local_shape(mesh.coordinate()), local_part_of(like).options()), mesh,
      layout);
}

class ResultLayouts final : public torch::autograd::FunctionPreHook {
 public:
  ResultLayouts(const at::Tensor& operand, at::TensorList results)
      : mesh_(distributed_impl(operand)->mesh()), operand_(layout_of(operand)->with_pending({})) {
    for (const at::Tensor& result : results) results_.push_back(layout_of(result));
  }

  const LayoutRef& operand() const { return operand_; }

  variable_list operator()(const variable_list& gradients) override {
    const auto known = std::ranges::find_if(gradients, &at::Tensor::defined);
    if (known == gradients.end()) return gradients;
    variable_list laid_out = gradients;
    for (size_t index = 0; index < laid_out.size(); ++index) {
      at::Tensor& gradient = laid_out[index];
      const Layout& result = *results_[index];
      if (!gradient.defined()) {
        gradient = zeros_in(result.with_pending({}), mesh_, *known);
        continue;
      }
      const LayoutRef now = layout_of(gradient);
      const LayoutRef wanted = result.with_pending(pending_besides(*now, operand_->split_parts()));
      if (wanted != now) gradient = redistribute(gradient, mesh_, wanted);
    }
    return laid_out;
  }

 private:
  const DeviceMesh& mesh_;
  LayoutRef operand_;
  std::vector<LayoutRef> results_;
};

// Whether the results have come of work that ranks share along a dimension which the call changes.
bool changes_split_dim(const Layout& operand, const Layout& result) {
  if (operand.ragged() || result.ragged() || !includes(result.used_parts(), operand.split_parts()))
    return false;
  if (!includes(result.split_parts(), operand.split_parts())) return !result.shape().empty();
  if (operand.dims().size() != result.dims().size()) return false;
  return !std::ranges::equal(operand.dims(), result.dims(), [](const auto& from, const auto& to) {
    return !is_split(from) || from == to;
  });
}

}  // namespace

void keep_gradient_layouts(const at::Tensor& operand, at::TensorList results) {
  const DistributedImpl* impl = distributed_impl(operand);
  if (impl == nullptr || !impl->layout_if_any() || results.empty() || !results[0].requires_grad() ||
      !impl->mesh().is_member()) {
    return;
  }
  const auto is_changed = [&](const at::Tensor& result) {
    return changes_split_dim(*impl->layout_if_any(), *layout_of(result));
  };
  if (std::ranges::none_of(results, is_changed) || impl->local().is_meta()) return;
  if (const auto& node = results[0].grad_fn())
    node->add_pre_hook(std::make_unique<ResultLayouts>(operand, results));
}

bool slice_gradient_in_segments(Invocation& call) {
  const auto node = torch::autograd::get_current_node();
  if (!node) return false;
  const ResultLayouts* known = nullptr;
  for (const auto& hook : node->pre_hooks()) {
    if (const auto* own = dynamic_cast<const ResultLayouts*>(hook.get())) known = own;
  }
  if (known == nullptr || known->operand()->shape() != call.argument("input_sizes").toIntVector())
    return false;
  const at::Tensor& gradient = call.operands[0].tensor;
  const at::Tensor result = zeros_in(known->operand()->with_pending(layout_of(gradient)->pending()),
                                     call.mesh(), gradient);
  result
      .slice(call.argument("dim").toInt(), call.argument("start").toInt(),
             call.argument("end").toInt(), call.argument("step").toInt())
      .copy_(gradient);
  call.set_results(result);
  return true;
}

}  // namespace shardwright
