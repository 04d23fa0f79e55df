#include "shardwright/runtime/dispatch/gradient_layouts.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/function.h>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/geometry.h"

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

class ReducedGradient final : public torch::autograd::FunctionPreHook {
 public:
  ReducedGradient(size_t output, Parts parts) : output_(output), parts_(std::move(parts)) {}

  variable_list operator()(const variable_list& gradients) override {
    const at::Tensor& gradient = gradients[output_];
    const DistributedImpl* impl = gradient.defined() ? distributed_impl(gradient) : nullptr;
    if (impl == nullptr || !impl->layout_if_any() || !impl->mesh().is_member()) return gradients;
    const LayoutRef& now = impl->layout_if_any();
    const LayoutRef wanted = now->with_pending(pending_besides(*now, parts_));
    if (wanted == now) return gradients;
    const PurposeScope purpose({"the gradient of a reduced sum"});
    variable_list reduced = gradients;
    // A residual connection has the same gradient, and so finds its sum remembered.
    reduced[output_] = gradient.requires_grad()
                           ? redistribute(gradient, impl->mesh(), wanted)
                           : from_local(read_shard(gradient, impl->mesh(), wanted), impl->mesh(),
                                        wanted, dense_strides_of(gradient));
    return reduced;
  }

 private:
  size_t output_;
  Parts parts_;
};

class PieceLayouts final : public torch::autograd::FunctionPreHook {
 public:
  PieceLayouts(const at::Tensor& operand, at::TensorList results)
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

bool is_split_piece(const Layout& operand, const Layout& result) {
  return !operand.ragged() && !result.ragged() && result.split_parts() == operand.split_parts() &&
         !std::ranges::equal(operand.dims(), result.dims(), [](const auto& from, const auto& to) {
           return !is_split(from) || from == to;
         });
}

}  // namespace

void reduce_gradient_with(const at::Tensor& pending, const Layout& reduced) {
  if (!pending.requires_grad() || !at::GradMode::is_enabled() || !pending.grad_fn()) return;
  const LayoutRef layout = layout_of(pending);
  if (layout->pending().size() != 1 || layout->pending()[0].reduce != ReduceOp::kSum) return;
  Parts parts = without(layout->pending()[0].parts, reduced.used_parts()).value_or(Parts{});
  if (parts.empty()) return;
  pending.grad_fn()->add_tensor_pre_hook(
      std::make_unique<ReducedGradient>(pending.output_nr(), std::move(parts)));
}

void keep_layouts_of_pieces(const at::Tensor& operand, at::TensorList pieces) {
  const DistributedImpl* impl = distributed_impl(operand);
  if (impl == nullptr || !impl->layout_if_any() || pieces.empty() || !pieces[0].requires_grad() ||
      !impl->mesh().is_member()) {
    return;
  }
  const auto stays_split = [&](const at::Tensor& piece) {
    return is_split_piece(*impl->layout_if_any(), *layout_of(piece));
  };
  if (std::ranges::none_of(pieces, stays_split) || impl->local().is_meta()) return;
  if (const auto& node = pieces[0].grad_fn())
    node->add_pre_hook(std::make_unique<PieceLayouts>(operand, pieces));
}

bool slice_gradient_in_segments(Invocation& call) {
  const auto node = torch::autograd::get_current_node();
  if (!node) return false;
  const PieceLayouts* known = nullptr;
  for (const auto& hook : node->pre_hooks()) {
    if (const auto* own = dynamic_cast<const PieceLayouts*>(hook.get())) known = own;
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
