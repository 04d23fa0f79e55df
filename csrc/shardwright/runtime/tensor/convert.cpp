#include "shardwright/runtime/tensor/convert.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/tensor/alias_group.h"
#include "shardwright/runtime/tensor/geometry.h"
#include "shardwright/runtime/tensor/gradient_hooks.h"
#include "shardwright/runtime/tensor/overlap.h"

namespace shardwright {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;

// An autograd node for a conversion. The context lives in `backward` itself, because the engine may
// call it on another thread.
struct Conversion : torch::autograd::Function<Conversion> {
  struct Saved : torch::CustomClassHolder {
    explicit Saved(TensorFunction function) : backward(std::move(function)) {}
    TensorFunction backward;
  };

  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const TensorFunction& convert, const TensorFunction& backward) {
    context->saved_data["backward"] =
        at::IValue::make_capsule(c10::make_intrusive<Saved>(backward));
    return convert(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto saved = context->saved_data["backward"].toCapsule();
    return {static_cast<const Saved&>(*saved).backward(gradients[0]), {}, {}};
  }
};

template <typename Forward, typename Backward>
at::Tensor differentiably(const at::Tensor& input, const Forward& forward,
                          const Backward& backward) {
  if (!input.requires_grad() || !at::GradMode::is_enabled()) return forward(input);
  return Conversion::apply(input, TensorFunction(forward), TensorFunction(backward));
}

// The derivative of the value by each share of it.
double weight_of_share(const Layout& layout) {
  double weight = 1;
  for (const Pending& pending : layout.pending()) {
    TORCH_CHECK(pending.reduce == ReduceOp::kSum || pending.reduce == ReduceOp::kAverage,
                "a share of a pending ", to_string(pending.reduce),
                " has no gradient of its own; redistribute it first");
    if (pending.reduce == ReduceOp::kAverage) weight /= position_count(pending.parts);
  }
  return weight;
}

at::Tensor scaled(const at::Tensor& tensor, double factor) {
  return factor == 1 ? tensor : tensor * factor;
}

// The same memory, outside any autograd graph.
at::Tensor detached_alias(const at::Tensor& tensor, const c10::VariableVersion& version) {
  const bool is_inference = tensor.is_inference();
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      is_inference        ? c10::VariableVersion(c10::VariableVersion::DISABLED)
      : version.enabled() ? version
                          : c10::VariableVersion(0),
      true));
}

void check_plain(const at::Tensor& tensor, const char* function) {
  TORCH_CHECK_TYPE(distributed_impl(tensor) == nullptr, function,
                   " takes a plain tensor; use redistribute for one that is already distributed");
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided, function, " takes dense tensors only");
}

at::Tensor on_device_of(const DeviceMesh& mesh, const at::Tensor& tensor) {
  return tensor.is_meta() ? tensor : tensor.to(mesh.device());
}

at::Tensor shape_only_shard(const Layout& layout, const DeviceMesh& mesh, const at::Tensor& like) {
  return at::empty(layout.local_shape(mesh.coordinate()), like.options().device(at::kMeta));
}

// `source_index` counts into `source_mesh`.
at::Tensor receive_shard(const at::Tensor& whole, const DeviceMesh& source_mesh, int source_index,
                         const DeviceMesh& mesh, const LayoutRef& layout) {
  if (whole.dim() == 0) {
    const LayoutRef as_vector = Layout::make({{whole_factor(1)}}, layout->pending());
    return receive_shard(whole.view(1), source_mesh, source_index, mesh, as_vector).squeeze(0);
  }
  const LayoutRef held = held_by_one(layout->shape(), source_mesh, source_index);
  const at::Tensor own =
      on_device_of(mesh, whole.narrow(0, 0, held->local_shape(source_mesh.coordinate())[0]));
  return copy_shard(wrap(own, held, source_mesh, own.device()), mesh, layout);
}

// Gives nothing if the move must run as usual.
at::Tensor move_beside_product(const DistributedImpl& source, const LayoutRef& layout) {
  const DeviceMesh& mesh = source.mesh();
  const auto element_size = static_cast<int64_t>(source.itemsize());
  if (source.numel() * element_size < RowPieces::least_bytes || source.local().is_meta()) return {};
  const MoveRef move = Move::between(source.distribution(), mesh, layout, mesh);
  if (const at::Tensor shard = PendingReduceScatter::take(*move, source.local()); shard.defined())
    return wrap(shard, layout, mesh, source.device());
  std::optional<RowPieces> pieces = RowPieces::of(*move, mesh, element_size);
  if (!pieces || !layout->is_replicated()) return {};
  source.alias_group()->before_read();
  const auto pending_gather =
      std::make_shared<PendingGather>(std::move(*pieces), source.local(), layout->shape());
  at::Tensor result = wrap_replicated(pending_gather->whole(), mesh, source.device());
  distributed_impl(result)->set_pending_shard(pending_gather);
  return result;
}

}  // namespace

LayoutRef held_by_one(const Shape& shape, const DeviceMesh& mesh, int index) {
  std::vector<int64_t> sizes(mesh.grid().size());
  sizes[index] = shape[0];
  std::vector<DimLayout> dims = Layout::replicated(shape)->dims();
  dims[0] = {sized_factor(mesh.grid().all_axes(), sizes)};
  return Layout::make(std::move(dims));
}

at::Tensor distribute(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                      std::optional<int> source_index) {
  check_plain(tensor, "distribute_tensor");
  const DeviceMesh& source = mesh.observers() != nullptr ? *mesh.observers() : mesh;
  if (source_index && (*source_index < 0 || *source_index >= source.grid().size())) {
    fail("src_data_rank is ", *source_index, ", but the mesh has ", source.grid().size(), " ranks");
  }
  const at::Tensor whole = tensor.detach();
  at::Tensor shard;
  if (source.is_member() && source_index && source.grid().size() > 1) {
    shard = receive_shard(whole, source, *source_index, mesh, layout);
  } else if (!mesh.is_member()) {
    shard = shape_only_shard(*layout, mesh, whole);
  } else {
    shard = on_device_of(mesh, copy_shard(whole, mesh, layout));
  }
  const c10::Device device = mesh.is_member()  ? shard.device()
                             : whole.is_meta() ? at::kMeta
                                               : mesh.device();
  return wrap(shard, layout, mesh, device).set_requires_grad(tensor.requires_grad());
}

at::Tensor redistribute(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                        Neighbour neighbour) {
  const DistributedImpl* impl = distributed_impl(tensor);
  const DeviceMesh& source_mesh = impl != nullptr ? impl->mesh() : mesh;
  const LayoutRef source = layout_of(tensor);
  // No node, so that a pending gradient flows on and is added up before it is reduced.
  if (impl != nullptr && &source_mesh == &mesh && source == layout) return at::alias(tensor);
  watch_gradient(tensor);
  return differentiably(
      tensor,
      [&](const at::Tensor& input) {
        if (neighbour == Neighbour::kProduct && impl != nullptr && &source_mesh == &mesh) {
          if (at::Tensor result = move_beside_product(*impl, layout); result.defined())
            return result;
        }
        at::Tensor result =
            wrap(copy_shard(input, mesh, layout, Reduced::kForget), layout, mesh, input.device());
        if (impl != nullptr && &source_mesh == &mesh)
          distributed_impl(result)->set_origin(impl->origin());
        return result;
      },
      [source, &source_mesh, neighbour](const at::Tensor& gradient) {
        const PurposeScope purpose({"the gradient of redistribute"});
        return redistribute(gradient, source_mesh, source->with_pending({}), neighbour);
      });
}

at::Tensor from_local(const at::Tensor& local, const DeviceMesh& mesh, const LayoutRef& layout,
                      at::OptionalIntArrayRef strides, const Parts& working) {
  check_plain(local, "from_local");
  if (const Shape expected = layout->local_shape(mesh.coordinate());
      mesh.is_member() && local.sizes() != at::IntArrayRef(expected)) {
    fail("rank ", mesh.rank(), " passed a shard of shape ", bracketed(local.sizes()),
         ", but holds ", bracketed(expected), " of the layout ", to_string(*layout, mesh.grid()));
  }
  if (local.requires_grad()) watch_gradient(local);
  return differentiably(
      on_device_of(mesh, local),
      [&](const at::Tensor& input) {
        if (!mesh.is_member()) {
          return wrap(shape_only_shard(*layout, mesh, input), layout, mesh, mesh.device(), strides);
        }
        const c10::VariableVersion& version = input.unsafeGetTensorImpl()->version_counter();
        at::Tensor result =
            wrap(detached_alias(input, version), layout, mesh, input.device(), strides);
        if (version.enabled() && !result.is_inference()) {
          result.unsafeGetTensorImpl()->set_version_counter(version);
        }
        return result;
      },
      [layout, working, &mesh, shape = local.requires_grad() ? local.sizes().vec() : Shape{},
       is_meta = local.is_meta()](const at::Tensor& gradient) {
        if (!mesh.is_member() && !is_meta) return at::zeros(shape, gradient.options());
        // Each share takes the whole gradient, so a second derivative adds up over the shares.
        std::vector<Pending> sums = layout->pending();
        for (Pending& entry : sums) entry.reduce = ReduceOp::kSum;
        sums.push_back({ReduceOp::kSum, working});
        return scaled(
            to_local(gradient, mesh, layout->with_pending({}), layout->with_pending(sums)),
            weight_of_share(*layout));
      });
}

LayoutRef layout_of_shards(const at::Tensor& local, const DeviceMesh& mesh,
                           const Placements& placements) {
  const auto splits = [](const Placement& placement) {
    return std::holds_alternative<Shard>(placement) ||
           std::holds_alternative<RaggedShard>(placement);
  };
  if (std::ranges::none_of(placements, splits) || !mesh.is_member()) {
    return layout_from(placements, mesh.grid(), local.sizes());
  }
  // A message of fixed length lets ranks notice that they disagree even on the dimension count.
  constexpr int64_t kMostDims = 64;
  Shape message = local.sizes().vec();
  message.resize(kMostDims + 1, -1);
  const Group& group = mesh.group_along(mesh.grid().all_axes());
  const at::Tensor replies = group.all_gather(at::tensor(message).to(mesh.device())).cpu();
  std::vector<Shape> shapes(mesh.grid().size());
  for (int64_t member = 0; member < group.size(); ++member) {
    const int64_t* const reply = replies.const_data_ptr<int64_t>() + member * (kMostDims + 1);
    shapes[mesh.grid().index_of(group.ranks()[member]).value_or(0)].assign(
        reply, std::find(reply, reply + kMostDims, -1));
  }
  return layout_from_shards(placements, mesh.grid(), shapes);
}

at::Tensor to_local(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutRef& layout,
                    const LayoutRef& gradient_layout) {
  const DistributedImpl* impl = distributed_impl(tensor);
  const bool stays = layout_of(tensor) == layout && (impl == nullptr || &impl->mesh() == &mesh);
  if (stays && impl == nullptr && !tensor.requires_grad()) return tensor;
  watch_gradient(tensor);
  return differentiably(
      tensor,
      [&](const at::Tensor& input) {
        if (!stays) return copy_shard(input, mesh, layout);
        if (impl == nullptr)
          return detached_alias(input, input.unsafeGetTensorImpl()->version_counter());
        impl->alias_group()->before_read();
        return detached_alias(impl->local(), impl->alias_group()->version());
      },
      [layout, gradient_layout, &mesh,
       strides = dense_strides_of(tensor)](const at::Tensor& gradient) {
        const LayoutRef laid_out = gradient_layout ? gradient_layout : layout->with_pending({});
        return from_local(
            gradient_layout ? gradient : scaled(gradient, 1 / weight_of_share(*layout)), mesh,
            laid_out, strides);
      });
}

}  // namespace shardwright
