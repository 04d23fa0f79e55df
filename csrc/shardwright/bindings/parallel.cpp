// What `parallelize` and `forward_backward` are made of.

#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/search/sample_mixing.h"
#include "shardwright/core/search/tensor_parallel.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/kernels/random.h"
#include "shardwright/runtime/parallel/gradient_reducer.h"

namespace shardwright::bindings {
namespace {

void bind_capture(py::module_& module) {
  py::enum_<Capture::Role>(module, "Role")
      .value("PARAMETER", Capture::Role::kParameter)
      .value("BATCH", Capture::Role::kBatch)
      .value("OTHER", Capture::Role::kOther);
  py::class_<Graph>(module, "Graph")
      .def("find_sample_mixing", find_sample_mixing)
      .def("split_parameters", [](const Graph& graph, const Mesh& grid, int axis) {
        std::vector<LayoutHandle> layouts;
        for (const auto& [value, layout] : split_parameters(graph, grid.whole_axis(axis)))
          layouts.push_back({layout});
        return layouts;
      });
  bind_scope<Capture>(module, "Capture")
      .def(py::init<const DeviceMesh&>())
      .def("stand_in", [](Scope<Capture>& self, const at::Tensor& tensor, Capture::Role role,
                          bool keep_data) { return self.get().stand_in(tensor, role, keep_data); })
      .def("graph", [](Scope<Capture>& self) { return self.get().graph(); });
}

}  // namespace

void bind_parallel(py::module_& module) {
  bind_capture(module);
  py::class_<GradientReducer, std::shared_ptr<GradientReducer>>(module, "GradientReducer")
      .def(py::init([](const DeviceMesh& mesh, int replica_axis, int64_t bucket_bytes) {
        return std::make_shared<GradientReducer>(mesh, Parts{mesh.grid().whole_axis(replica_axis)},
                                                 bucket_bytes);
      }))
      .def("watch", &GradientReducer::watch, Unlocked())
      .def("foreign_leaves", &GradientReducer::foreign_leaves, Unlocked())
      .def("begin_step", &GradientReducer::begin_step, Unlocked())
      .def("before_last_backward", &GradientReducer::before_last_backward, Unlocked())
      .def("finish_step", &GradientReducer::finish_step, Unlocked())
      .def("abandon_step", &GradientReducer::abandon_step, Unlocked());
  bind_scope<LabelCounter>(module, "LabelCounter")
      .def(py::init<>())
      .def("saw_only_means", [](Scope<LabelCounter>& self) { return self.get().saw_only_means; })
      .def("counts", [](Scope<LabelCounter>& self) { return self.get().counts; });
  bind_scope<MicroBatchRandomness>(module, "MicroBatchRandomness")
      .def(py::init([](const DeviceMesh& mesh, uint64_t seed, int64_t begin, int64_t end) {
        return Scope<MicroBatchRandomness>(mesh, seed, Range{begin, end});
      }));
}

}  // namespace shardwright::bindings
