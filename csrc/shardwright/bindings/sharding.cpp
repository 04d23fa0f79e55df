// Sharded data parallel: its engine, its loader and its optimizer.

#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/sharding/flat.h"
#include "shardwright/runtime/comm/buffers.h"
#include "shardwright/runtime/sharding/activation_offload.h"
#include "shardwright/runtime/sharding/engine.h"
#include "shardwright/runtime/sharding/muon.h"
#include "shardwright/runtime/sharding/stored_tensor.h"

namespace shardwright::bindings {
namespace {

// The `size` neighbouring ranks of an axis.
AxisPart block_of(int axis, int size) { return {axis, size, 1}; }

Parts whole_axes(const DeviceMesh& mesh, const std::vector<int>& axes) {
  Parts parts;
  for (const int axis : axes) parts.push_back(mesh.grid().whole_axis(axis));
  return simplified(parts);
}

// A shard, and the mesh and layout of its gathered leaf, and the axes of that mesh that hold
// replicas.
using MemberTuple =
    std::tuple<at::Tensor, const DeviceMesh*, std::optional<LayoutHandle>, std::vector<int>>;

std::shared_ptr<Unit> add_unit(ShardingEngine& engine, const std::vector<MemberTuple>& tuples,
                               const UnitOptions& options) {
  std::vector<Unit::Member> members;
  members.reserve(tuples.size());
  for (const auto& [shard, mesh, layout, data_axes] : tuples) {
    members.push_back({shard, mesh, layout ? layout->layout : nullptr,
                       mesh != nullptr ? whole_axes(*mesh, data_axes) : Parts{}});
  }
  return engine.add_unit(members, options);
}

void bind_units(py::module_& module) {
  py::class_<UnitOptions>(module, "UnitOptions")
      .def(py::init<std::optional<at::ScalarType>, std::optional<at::ScalarType>, bool, bool, bool,
                    bool>());
  py::class_<Unit, std::shared_ptr<Unit>>(module, "Unit")
      .def("gathered_views", &Unit::gathered_views)
      .def_readwrite("swap", &Unit::swap)
      .def_readwrite("keeps_memory", &Unit::keeps_memory)
      .def_readwrite("on_reduced", &Unit::on_reduced)
      .def_readwrite("custom_gather", &Unit::custom_gather)
      .def_readwrite("custom_scatter_sum", &Unit::custom_scatter_sum)
      .def_readwrite("custom_sum", &Unit::custom_sum)
      .def_readwrite("float8_type", &Unit::float8_type)
      .def_readwrite("float8_parameters", &Unit::float8_parameters)
      .def_readwrite("synchronises", &Unit::synchronises)
      .def_readwrite("divisor", &Unit::divisor);
  py::class_<Site, std::shared_ptr<Site>>(module, "Site")
      .def(py::init<>())
      .def("holds_memory_of",
           [](const Site& site, const at::Tensor& tensor) {
             return std::ranges::any_of(
                 site.units, [&](const auto& unit) { return unit->holds_memory_of(tensor); });
           })
      .def_readwrite("units", &Site::units)
      .def_readwrite("reshards_after_forward", &Site::reshards_after_forward);
  const py::class_<ActivationOffload::Saved, std::shared_ptr<ActivationOffload::Saved>> saved(
      module, "OffloadedTensor");
  py::class_<ActivationOffload>(module, "ActivationOffload")
      .def(py::init<>())
      .def("save", &ActivationOffload::save, Unlocked())
      .def("load", &ActivationOffload::load, Unlocked())
      .def("finish_saving", &ActivationOffload::finish_saving, Unlocked());
  module.def("flatten_over",
             [](const std::vector<LayoutHandle>& handles, int axis, int size, c10::Device device) {
               std::vector<LayoutRef> layouts;
               layouts.reserve(handles.size());
               for (const LayoutHandle& handle : handles) layouts.push_back(handle.layout);
               std::vector<LayoutHandle> flattened;
               for (const LayoutRef& layout :
                    flatten_over(layouts, block_of(axis, size), flat_alignment_on(device)))
                 flattened.push_back({layout});
               return flattened;
             });
}

}  // namespace

void bind_sharding(py::module_& module) {
  bind_units(module);
  py::class_<ShardingEngine, GradientSync, std::shared_ptr<ShardingEngine>>(module,
                                                                            "ShardingEngine")
      .def(py::init([](const DeviceMesh& mesh, int shard_size, const std::vector<int>& data_axes,
                       int64_t accumulation_steps) {
        const py::gil_scoped_release unlocked;
        return std::make_shared<ShardingEngine>(mesh, block_of(data_axes.back(), shard_size),
                                                whole_axes(mesh, data_axes), accumulation_steps);
      }))
      .def("add_unit", add_unit, Unlocked())
      .def("bind_unit", &ShardingEngine::bind_unit, Unlocked())
      .def("enter", &ShardingEngine::enter, Unlocked())
      .def("leave", &ShardingEngine::leave, Unlocked())
      .def("hold", &ShardingEngine::hold, Unlocked())
      .def("wait_for_replicas", &ShardingEngine::wait_for_replicas, Unlocked())
      .def("finish_plain_backward", &ShardingEngine::finish_plain_backward, Unlocked())
      .def("forget_iteration", &ShardingEngine::forget_iteration, Unlocked());
  module.def(
      "read_own_slices",
      [](const at::Tensor& target,
         const std::vector<std::tuple<std::string, int64_t, at::ScalarType, Shape, Shape, Shape>>&
             fields) {
        std::vector<StoredBox> boxes;
        boxes.reserve(fields.size());
        for (const auto& [path, offset, type, start, size, strides] : fields)
          boxes.push_back({path, offset, type, start, size, strides});
        return read_own_slices(target, boxes);
      },
      Unlocked());
  module.def(
      "orthogonalise_each",
      [](const std::vector<at::Tensor>& like, const std::array<double, 3>& coefficients, int steps,
         double epsilon, const std::function<at::Tensor(size_t)>& make,
         const std::function<void(size_t, const at::Tensor&)>& use) {
        return orthogonalise_each(like, {coefficients, steps, epsilon}, make, use);
      },
      Unlocked());
}

}  // namespace shardwright::bindings
