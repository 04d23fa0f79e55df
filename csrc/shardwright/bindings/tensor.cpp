// Distributed tensors and their contexts.

#include <ATen/Functions.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/error.h"
#include "shardwright/core/layout/constraint.h"
#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/kernels/counter_random.h"
#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/tensor/consistency.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/geometry.h"
#include "shardwright/runtime/tensor/move.h"

namespace shardwright::bindings {
namespace {

// `request` is a ShapedLayout or a sequence of placements.
LayoutRef resolve(const py::handle& request, const DeviceMesh& mesh, at::IntArrayRef shape) {
  if (py::isinstance<LayoutHandle>(request)) return request.cast<const LayoutHandle&>().layout;
  return layout_from(to_placements(request), mesh.grid(), shape);
}

// A contextvars.ContextVar that holds (mesh, strict, count). It is never freed.
PyObject* loss_parallel_variable = nullptr;

LossParallelState read_loss_parallel() {
  const py::gil_scoped_acquire lock;
  const auto [mesh, strict, count] = py::handle(loss_parallel_variable)
                                         .attr("get")()
                                         .cast<std::tuple<const DeviceMesh*, bool, int>>();
  return {count > 0, strict, mesh};
}

// Where ranks hold the same shard, among the given axes.
Parts replicas_along(const std::vector<int>& axes, const Layout& layout, const DeviceMesh& mesh) {
  Parts parts;
  for (const int axis : axes) parts.push_back(mesh.grid().whole_axis(axis));
  return without(as_set(parts), layout.used_parts()).value_or(Parts{});
}

at::Tensor numbered(at::Tensor tensor) {
  if (is_checking()) number_new_tensor(tensor);
  return tensor;
}

// With `may_differ`, the caller makes the replicas equal afterwards.
at::Tensor from_local_shard(const at::Tensor& local, const DeviceMesh& mesh,
                            const py::handle& request, const std::optional<Shape>& shape,
                            bool may_differ, const std::vector<int>& working_axes) {
  LayoutRef layout = shape ? resolve(request, mesh, *shape) : nullptr;
  const Placements placements = shape ? Placements{} : to_placements(request);
  const py::gil_scoped_release unlocked;
  const PurposeScope purpose({"from_local"});
  if (!layout) layout = layout_of_shards(local, mesh, placements);
  const Shape strides =
      layout->is_split() ? contiguous_strides(layout->shape()) : dense_strides_of(local);
  at::Tensor result =
      from_local(local, mesh, layout, strides, replicas_along(working_axes, *layout, mesh));
  if (is_checking() && !may_differ)
    expect_replicated(local, mesh, mesh.grid().parts_besides(layout->used_parts()), "from_local");
  return numbered(std::move(result));
}

at::Tensor distribute_whole(const at::Tensor& tensor, const DeviceMesh& mesh,
                            const py::handle& request, std::optional<int> source_index) {
  const LayoutRef layout = resolve(request, mesh, tensor.sizes());
  const py::gil_scoped_release unlocked;
  const PurposeScope purpose({"distribute_tensor"});
  at::Tensor result = distribute(tensor, mesh, layout, source_index);
  if (is_checking() && !source_index)
    expect_replicated(tensor, mesh, mesh.grid().all_axes(), "distribute_tensor");
  return numbered(std::move(result));
}

at::Tensor redistribute_to(const at::Tensor& tensor, const DeviceMesh& mesh,
                           const py::handle& request, bool is_beside_product) {
  const LayoutRef layout = resolve(request, mesh, tensor.sizes());
  const py::gil_scoped_release unlocked;
  const PurposeScope purpose({"redistribute"});
  const DistributedImpl* impl = distributed_impl(tensor);
  at::Tensor result = redistribute(tensor, mesh, layout,
                                   is_beside_product ? Neighbour::kProduct : Neighbour::kUnknown);
  return impl != nullptr && &impl->mesh() == &mesh ? result : numbered(result);
}

// Splits a tensor as `wanted` says, but leaves it its replicas' split along the mesh's first axis.
at::Tensor constrain(const at::Tensor& tensor, const DeviceMesh& mesh, const LayoutHandle& wanted) {
  const DistributedImpl* impl = distributed_impl(tensor);
  if (impl != nullptr && &impl->mesh() != &mesh) return tensor;
  const LayoutRef now = impl != nullptr ? impl->distribution() : Layout::replicated(tensor.sizes());
  const LayoutRef layout =
      constrained_layout(*now, *wanted.layout, mesh.grid(), mesh.context().parts());
  if (layout->dims() == now->dims()) return tensor;
  const py::gil_scoped_release unlocked;
  const PurposeScope purpose({"a layout that the plan or sw.shard has set"});
  return redistribute(tensor, mesh, layout, Neighbour::kProduct);
}

std::string describe_redistribution(const at::Tensor& tensor, const DeviceMesh& mesh,
                                    const py::handle& request) {
  const DistributedImpl& impl = expect_distributed(tensor);
  const MoveRef move =
      Move::between(impl.distribution(), impl.mesh(), resolve(request, mesh, tensor.sizes()), mesh);
  return to_string(move->plan(), static_cast<int>(tensor.element_size()));
}

// A rank outside the mesh holds nothing.
at::Tensor shown(const at::Tensor& tensor, const at::Tensor& local) {
  return expect_distributed(tensor).mesh().is_member() ? local : at::empty({0}, tensor.options());
}

at::Tensor local_of(const at::Tensor& tensor, bool whole, const py::handle& gradient_request) {
  const DistributedImpl& impl = expect_distributed(tensor);
  if (const DeviceMesh* observers = impl.mesh().observers(); whole && observers != nullptr) {
    const py::gil_scoped_release unlocked;
    const PurposeScope purpose({"full_tensor"});
    const LayoutRef replicated = Layout::replicated(tensor.sizes());
    return to_local(redistribute(tensor, *observers, replicated), *observers, replicated);
  }
  if (whole) expect_data_in_stage(impl);
  const LayoutRef gradient_layout =
      gradient_request.is_none() ? nullptr : resolve(gradient_request, impl.mesh(), tensor.sizes());
  const py::gil_scoped_release unlocked;
  const PurposeScope purpose({whole ? "full_tensor" : "to_local"});
  return shown(tensor, to_local(tensor, impl.mesh(),
                                whole ? Layout::replicated(tensor.sizes()) : impl.distribution(),
                                gradient_layout));
}

// The shard, for work that differs along `axes`: where ranks hold the same, their gradients add up.
at::Tensor local_for_work(const at::Tensor& tensor, const DeviceMesh& mesh,
                          const std::vector<int>& axes) {
  const LayoutRef layout = layout_of(tensor);
  const Parts repeated = replicas_along(axes, *layout, mesh);
  const bool has_other_shares = std::ranges::any_of(
      layout->pending(), [](const Pending& entry) { return entry.reduce != ReduceOp::kSum; });
  if (has_other_shares && !repeated.empty() && tensor.requires_grad()) {
    fail("local_map cannot tell the gradient of an input that lies as ",
         to_string(*layout, mesh.grid()), "; pass in_grad_placements");
  }
  at::Tensor local =
      to_local(tensor, mesh, layout,
               repeated.empty() ? nullptr : layout->with_pending({{ReduceOp::kSum, repeated}}));
  return distributed_impl(tensor) != nullptr ? shown(tensor, local) : local;
}

py::tuple placements(const at::Tensor& tensor) {
  const DistributedImpl& impl = expect_distributed(tensor);
  const auto found = placements_of(*impl.distribution(), impl.mesh().grid());
  if (!found) {
    fail("placements cannot express the layout ",
         to_string(*impl.distribution(), impl.mesh().grid()),
         "; use shardwright.layout_of(tensor)");
  }
  return to_python(*found);
}

void bind_conversions(py::module_& module) {
  module.def("is_distributed", [](const py::handle& object) {
    return THPVariable_Check(object.ptr()) &&
           distributed_impl(THPVariable_Unpack(object.ptr())) != nullptr;
  });
  module.def(
      "mesh_of", [](const at::Tensor& tensor) { return &expect_distributed(tensor).mesh(); },
      kBorrowed);
  module.def("layout_of", [](const at::Tensor& tensor) {
    return LayoutHandle{expect_distributed(tensor).distribution()};
  });
  module.def("placements_of", placements);
  module.def("distribute", distribute_whole);
  module.def("redistribute", redistribute_to, py::arg("tensor"), py::arg("mesh"),
             py::arg("request"), py::arg("is_beside_product") = false);
  module.def("resolve_layout",
             [](const py::handle& request, const DeviceMesh& mesh, const Shape& shape) {
               return LayoutHandle{resolve(request, mesh, shape)};
             });
  module.def("constrain", constrain);
  module.def("describe_redistribution", describe_redistribution);
  module.def("fingerprint", fingerprint, Unlocked());
  module.def("unset_tensor", [](const LayoutHandle& handle, const DeviceMesh& mesh,
                                at::ScalarType type, c10::Device device) {
    const at::Tensor shard =
        at::empty(handle.layout->local_shape(mesh.coordinate()),
                  at::dtype(type).device(mesh.is_member() ? device : at::kMeta));
    if (shard.is_floating_point() && mesh.is_member()) shard.fill_(NAN);
    return numbered(wrap(shard, handle.layout, mesh, device));
  });
  module.def("from_local", from_local_shard);
  module.def("lies_as", [](const at::Tensor& tensor, const py::handle& request) {
    const DistributedImpl& impl = expect_distributed(tensor);
    return impl.distribution() == resolve(request, impl.mesh(), tensor.sizes());
  });
  module.def("local_of", local_of);
  module.def("local_for_work", local_for_work, Unlocked());
}

}  // namespace

void bind_tensor(py::module_& module) {
  // Gives torch's errors their Python types, and drops their C++ stack traces.
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          std::rethrow_exception(thrown);
        } catch (const c10::Error&) {
          torch::translate_exception_to_python(thrown);
        }
      });
  bind_conversions(module);
  module.def("set_loss_parallel_variable", [](py::object variable) {
    loss_parallel_variable = variable.release().ptr();
    set_loss_parallel_source(read_loss_parallel);
  });
  module.def("counter_uniform", [](uint64_t key, const at::Tensor& like, bool portable) {
    const DistributedImpl& impl = expect_distributed(like);
    return (portable ? counter_uniform_portable : counter_uniform)(
        {key, 0}, *impl.distribution(), impl.mesh().coordinate(), like.device());
  });
}

}  // namespace shardwright::bindings
