#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "shardwright/core/layout/placement.h"
#include "shardwright/core/search/degrees.h"

namespace shardwright::bindings {

namespace py = pybind11;

// Whatever may wait for other ranks must let Python's other threads run.
using Unlocked = py::call_guard<py::gil_scoped_release>;

// For meshes, which are never freed.
constexpr auto kBorrowed = py::return_value_policy::reference;

// Python's base class of Shard, Replicate, Partial and RaggedShard.
struct PlacementObject {
  Placement placement;
};

Placements to_placements(const py::handle& sequence);
py::tuple to_python(const Placements& placements);

using NamedDegrees = std::map<std::string, int>;
Degrees degrees_from(const NamedDegrees& degrees);

// Keeps pybind11 from needing a holder of a const type.
struct LayoutHandle {
  LayoutRef layout;
};

// An object that acts for as long as it lives, as a context manager that ends its life.
template <typename Object>
class Scope {
 public:
  template <typename... Arguments>
    requires std::constructible_from<Object, const Arguments&...>
  explicit Scope(const Arguments&... arguments) : object_(std::make_unique<Object>(arguments...)) {}

  Object& get() {
    if (!object_) throw std::logic_error("this context has ended");
    return *object_;
  }
  void end() { object_.reset(); }

 private:
  std::unique_ptr<Object> object_;
};

template <typename Object>
py::class_<Scope<Object>> bind_scope(py::module_& module, const char* name) {
  return py::class_<Scope<Object>>(module, name)
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](Scope<Object>& self, const py::args& /*error*/) { self.end(); });
}

void bind_layout(py::module_& module);
void bind_job(py::module_& module);
void bind_tensor(py::module_& module);
void bind_rules(py::module_& module);
void bind_settings(py::module_& module);
void bind_sharding(py::module_& module);
void bind_parallel(py::module_& module);
void bind_schedule(py::module_& module);
void bind_cluster(py::module_& module);
void bind_planner(py::module_& module);
void bind_step(py::module_& module);
void bind_loss(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_balance(py::module_& module);
void bind_spreading(py::module_& module);
void bind_blocks(py::module_& module);

}  // namespace shardwright::bindings
