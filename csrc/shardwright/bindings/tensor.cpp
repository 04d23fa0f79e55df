// Meshes, distributed tensors and their contexts.

#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/comm/record.h"
#include "shardwright/runtime/dispatch/dispatch.h"
#include "shardwright/runtime/kernels/counter_random.h"
#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/tensor/convert.h"
#include "shardwright/runtime/tensor/geometry.h"

namespace shardwright::bindings {
namespace {

constexpr auto kBorrowed = py::return_value_policy::reference;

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

void bind_mesh(py::module_& module) {
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def(py::init<int, int, Communicator::GroupFactory>())
      .def("close", &Communicator::close);
  py::class_<DeviceMesh, std::unique_ptr<DeviceMesh, py::nodelete>>(module, "Mesh")
      .def_static(
          "get",
          [](const std::shared_ptr<Communicator>& communicator, const Mesh& grid,
             c10::Device device) {
            install_dispatch();
            return &DeviceMesh::get(communicator, grid, device);
          },
          kBorrowed)
      .def_property_readonly("grid", &DeviceMesh::grid)
      .def_property_readonly("device", &DeviceMesh::device)
      .def_property_readonly("rank", &DeviceMesh::rank)
      .def_property_readonly("is_member", &DeviceMesh::is_member)
      .def_property_readonly("coordinate", &DeviceMesh::coordinate)
      .def("sub_mesh", &DeviceMesh::sub_mesh, kBorrowed)
      .def(
          "all_gather",
          [](const DeviceMesh& mesh, const at::Tensor& tensor) {
            return mesh.group_along(mesh.grid().all_axes())
                .all_gather(tensor.to(mesh.device()).contiguous());
          },
          Unlocked())
      .def(
          "broadcast",
          [](const DeviceMesh& mesh, const at::Tensor& tensor) {
            at::Tensor shared = tensor.to(mesh.device()).clone(at::MemoryFormat::Contiguous);
            mesh.group_along(mesh.grid().all_axes()).broadcast(shared);
            return shared;
          },
          Unlocked());
}

at::Tensor from_local_shard(const at::Tensor& local, const DeviceMesh& mesh,
                            const py::handle& request, const std::optional<Shape>& shape) {
  LayoutRef layout = shape ? resolve(request, mesh, *shape) : nullptr;
  const Placements placements = shape ? Placements{} : to_placements(request);
  const py::gil_scoped_release unlocked;
  if (!layout) layout = layout_of_shards(local, mesh, placements);
  if (layout->is_split()) return from_local(local, mesh, layout);
  return from_local(local, mesh, layout, dense_strides_of(local));
}

// A rank outside the mesh holds nothing.
at::Tensor shown(const at::Tensor& tensor, const at::Tensor& local) {
  return expect_distributed(tensor).mesh().is_member() ? local : at::empty({0}, tensor.options());
}

at::Tensor local_of(const at::Tensor& tensor, bool whole, const py::handle& gradient_request) {
  const DistributedImpl& impl = expect_distributed(tensor);
  const LayoutRef gradient_layout =
      gradient_request.is_none() ? nullptr : resolve(gradient_request, impl.mesh(), tensor.sizes());
  const py::gil_scoped_release unlocked;
  return shown(tensor, to_local(tensor, impl.mesh(),
                                whole ? Layout::replicated(tensor.sizes()) : impl.distribution(),
                                gradient_layout));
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
  module.def("distribute", [](const at::Tensor& tensor, const DeviceMesh& mesh,
                              const py::handle& request, std::optional<int> source_index) {
    const LayoutRef layout = resolve(request, mesh, tensor.sizes());
    const py::gil_scoped_release unlocked;
    return distribute(tensor, mesh, layout, source_index);
  });
  module.def("redistribute",
             [](const at::Tensor& tensor, const DeviceMesh& mesh, const py::handle& request) {
               const LayoutRef layout = resolve(request, mesh, tensor.sizes());
               const py::gil_scoped_release unlocked;
               return redistribute(tensor, mesh, layout);
             });
  module.def("from_local", from_local_shard);
  module.def("local_of", local_of);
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
  bind_mesh(module);
  bind_conversions(module);
  bind_scope<CollectiveListener>(module, "CollectiveListener")
      .def(py::init([](const py::function& append) {
        const auto call =
            append.cast<std::function<void(std::string, std::vector<int>, int64_t)>>();
        return Scope<CollectiveListener>([call](const CollectiveRecord& record) {
          call(record.kind, record.ranks, record.bytes);
        });
      }));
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
