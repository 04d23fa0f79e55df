#include "shardwright/runtime/kernels/row_gradient.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/kernels/kernels.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"
#include "shardwright/runtime/tensor/pending_shard.h"

namespace shardwright {
namespace {

constexpr int64_t kSmallestTable = 1U << 16U;

struct PendingRows final : PendingShard {
  // Its result is a distributed tensor that has these as its shard.
  static at::Tensor make(const std::shared_ptr<PendingRows>& own, const LayoutRef& layout,
                         const DeviceMesh& mesh) {
    const Shape sizes = layout->local_shape(mesh.coordinate());
    own->shard = shard_without_memory(sizes, {sizes[1], 1}, own->values.options());
    at::Tensor gradient = wrap(own->shard, layout, mesh, own->shard.device());
    distributed_impl(gradient)->set_pending_shard(own);
    return gradient;
  }

  void complete() override {
    if (is_complete_) return;
    const CompletingShard plain;
    at::Tensor sum;
    if (!earlier.defined()) {
      sum = new_buffer(shard.sizes(), shard.options()).zero_();
    } else if (is_only_holder(earlier) && local_part_of(earlier).storage_offset() == 0) {
      sum = local_part_of(earlier);
    } else {
      sum = local_part_of(earlier).clone();
    }
    give_values(shard, sum.index_add_(0, rows, values));
    shard = earlier = rows = values = at::Tensor();
    is_complete_ = true;
  }

  at::Tensor shard;
  at::Tensor earlier;
  // No row comes twice.
  at::Tensor rows;
  at::Tensor values;
  const torch::autograd::Node* maker = nullptr;
};

struct RowLookup : torch::autograd::Function<RowLookup> {
  struct Saved : torch::CustomClassHolder {
    // That of the gradient.
    LayoutRef layout;
    const DeviceMesh* mesh = nullptr;
    int64_t padding = -1;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& indices, const c10::intrusive_ptr<Saved>& saved) {
    context->saved_data["lookup"] = at::IValue::make_capsule(saved);
    context->save_for_backward({indices});
    return at::embedding(local_part_of(weight), indices);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& outer) {
    const auto capsule = context->saved_data["lookup"].toCapsule();
    const auto& saved = static_cast<const Saved&>(*capsule);
    const at::Tensor indices = context->get_saved_variables()[0].to(at::kLong);
    if (at::GradMode::is_enabled()) {
      const int64_t count = saved.layout->local_shape(saved.mesh->coordinate())[0];
      const at::Tensor dense =
          at::embedding_dense_backward(outer[0], indices, count, saved.padding, false);
      return {from_local(dense, *saved.mesh, saved.layout), {}, {}};
    }
    const auto own = std::make_shared<PendingRows>();
    at::Tensor places;
    std::tie(own->rows, places) = at::_unique(indices, true, true);
    own->values = at::embedding_dense_backward(outer[0], places, own->rows.size(0), -1, false)
                      .masked_fill_((own->rows == saved.padding).unsqueeze(1), 0);
    own->maker = torch::autograd::get_current_node().get();
    return {PendingRows::make(own, saved.layout, *saved.mesh), {}, {}};
  }
};

}  // namespace

// Finding the distinct rows would make the host wait for an accelerator.
bool has_few_rows(const Invocation& call, const Decision& decision) {
  const Operand& weight = call.operands[0];
  return at::GradMode::is_enabled() && weight.impl != nullptr && weight.tensor.requires_grad() &&
         weight.tensor.is_leaf() && !decision.inputs[0].move && weight.local.is_cpu() &&
         weight.local.numel() >= kSmallestTable && weight.tensor.is_contiguous() &&
         decision.inputs[0].to->pending().empty() && !decision.inputs[0].to->ragged();
}

at::Tensor look_up_rows(const Invocation& call, const Decision& decision, const at::Tensor& indices,
                        int64_t padding) {
  const auto saved = c10::make_intrusive<RowLookup::Saved>();
  saved->layout = gradient_layout_of(decision, 0);
  saved->mesh = &call.mesh();
  saved->padding = padding;
  return RowLookup::apply(call.operands[0].tensor, indices, saved);
}

bool add_to_earlier_gradient(Invocation& call) {
  if (call.operands.size() != 2 || call.operands[1].impl == nullptr) return false;
  const auto* rows = dynamic_cast<const PendingRows*>(call.operands[1].impl->pending_shard());
  // Only autograd itself adds to a node's result while that node is still the current one.
  if (rows == nullptr || rows->earlier.defined() ||
      rows->maker != torch::autograd::get_current_node().get()) {
    return false;
  }
  const Operand& earlier = call.operands[0];
  const LayoutRef layout = layout_of(call.operands[1].tensor);
  if (earlier.impl == nullptr || !call.has_one_mesh() || layout_of(earlier.tensor) != layout ||
      earlier.tensor.dtype() != rows->values.dtype() || !earlier.local.is_contiguous()) {
    return false;
  }
  const auto sum = std::make_shared<PendingRows>();
  sum->earlier = earlier.tensor;
  sum->rows = rows->rows;
  sum->values = rows->values;
  call.set_results(PendingRows::make(sum, layout, call.mesh()));
  return true;
}

}  // namespace shardwright
