// The core's values: placements, grids, layouts and degrees.

#include <numeric>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/error.h"
#include "shardwright/core/reshard/plan.h"
#include "shardwright/core/reshard/routes.h"

namespace shardwright::bindings {
namespace {

template <typename Kind>
struct ObjectOf : PlacementObject {
  explicit ObjectOf(Kind value) : PlacementObject{std::move(value)} {}
  const Kind& value() const { return std::get<Kind>(placement); }
};

py::tuple ragged_dims(const RaggedShard& ragged) {
  std::vector<int> dims(ragged.dim_count);
  std::iota(dims.begin(), dims.end(), 0);
  return {py::cast(dims)};
}

py::tuple constructor_arguments(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) return py::make_tuple(shard->dim);
  if (const auto* partial = std::get_if<Partial>(&placement))
    return py::make_tuple(to_string(partial->reduce));
  if (const auto* ragged = std::get_if<RaggedShard>(&placement)) {
    return py::make_tuple(ragged_dims(*ragged), py::tuple(py::cast(ragged->units)));
  }
  return py::make_tuple();
}

std::string describe(const py::object& self) {
  std::string text;
  for (const py::handle argument :
       constructor_arguments(self.cast<const PlacementObject&>().placement)) {
    text += (text.empty() ? "" : ", ") + std::string(py::repr(argument));
  }
  return py::type::of(self).attr("__name__").cast<std::string>() + "(" + text + ")";
}

ObjectOf<RaggedShard> make_ragged(const std::vector<int>& dims, std::vector<int64_t> units) {
  RaggedShard ragged{static_cast<int>(dims.size()), std::move(units)};
  if (dims.empty() || !ragged_dims(ragged).equal(py::tuple(py::cast(dims)))) {
    fail("RaggedShard's dims must be (0, ..., k-1), not ", bracketed(dims));
  }
  return ObjectOf<RaggedShard>(std::move(ragged));
}

void bind_placements(py::module_& module) {
  py::class_<PlacementObject>(module, "Placement", "How a tensor lies on one mesh axis.")
      .def(
          "is_shard",
          [](const PlacementObject& self, std::optional<int> dim) {
            const auto* shard = std::get_if<Shard>(&self.placement);
            return shard != nullptr && dim.value_or(shard->dim) == shard->dim;
          },
          py::arg("dim") = py::none())
      .def("is_replicate",
           [](const PlacementObject& self) {
             return std::holds_alternative<Replicate>(self.placement);
           })
      .def(
          "is_partial",
          [](const PlacementObject& self, const std::optional<std::string>& reduce) {
            const auto* partial = std::get_if<Partial>(&self.placement);
            return partial != nullptr && (!reduce || reduce_op_named(*reduce) == partial->reduce);
          },
          py::arg("reduce_op") = py::none())
      .def(
          "__eq__",
          [](const PlacementObject& self, const PlacementObject& other) {
            return self.placement == other.placement;
          },
          py::is_operator())
      .def("__hash__",
           [](const PlacementObject& self) {
             return py::hash(constructor_arguments(self.placement));
           })
      .def("__repr__", describe)
      .def("__reduce__", [](const py::object& self) {
        return py::make_tuple(py::type::of(self),
                              constructor_arguments(self.cast<const PlacementObject&>().placement));
      });
  py::class_<ObjectOf<Replicate>, PlacementObject>(module, "Replicate",
                                                   "Every rank holds the same.")
      .def(py::init([] { return ObjectOf<Replicate>({}); }));
  py::class_<ObjectOf<Shard>, PlacementObject>(module, "Shard", "Split as by torch.chunk.")
      .def(py::init([](int dim) { return ObjectOf<Shard>({dim}); }), py::arg("dim"))
      .def_property_readonly("dim", [](const ObjectOf<Shard>& self) { return self.value().dim; });
  py::class_<ObjectOf<Partial>, PlacementObject>(module, "Partial", "A reduction is pending.")
      .def(py::init([](const std::string& reduce) {
             return ObjectOf<Partial>({reduce_op_named(reduce)});
           }),
           py::arg("reduce_op") = "sum")
      .def_property_readonly("reduce_op", [](const ObjectOf<Partial>& self) {
        return to_string(self.value().reduce);
      });
  py::class_<ObjectOf<RaggedShard>, PlacementObject>(module, "RaggedShard",
                                                     "Flattened, and dealt out in given ratios.")
      .def(py::init(&make_ragged), py::arg("dims"), py::arg("local_units"))
      .def_property_readonly(
          "dims", [](const ObjectOf<RaggedShard>& self) { return ragged_dims(self.value()); })
      .def_property_readonly("local_units", [](const ObjectOf<RaggedShard>& self) {
        return py::tuple(py::cast(self.value().units));
      });
}

// Layouts cross into Python as plain tuples.
using PartTuple = std::tuple<int, int, int>;
using FactorTuple = std::tuple<int64_t, std::vector<PartTuple>, std::optional<Shape>>;
using PendingTuple = std::pair<std::string, std::vector<PartTuple>>;
using RaggedTuple = std::tuple<PartTuple, int, Shape>;
using LayoutTuple = std::tuple<std::vector<std::vector<FactorTuple>>, std::vector<PendingTuple>,
                               std::optional<RaggedTuple>>;

Parts from_tuples(const std::vector<PartTuple>& tuples) {
  Parts parts;
  for (const auto& [axis, size, stride] : tuples) {
    if (size < 1 || stride < 1) fail("a part of an axis needs a positive size and stride");
    parts.push_back({axis, size, stride});
  }
  return parts;
}

std::vector<PartTuple> to_tuples(const Parts& parts) {
  std::vector<PartTuple> tuples;
  for (const AxisPart& part : parts) tuples.emplace_back(part.axis, part.size, part.stride);
  return tuples;
}

LayoutHandle layout_from_tuple(const Mesh& grid, const LayoutTuple& tuple) {
  const auto& [dim_tuples, pending_tuples, ragged_tuple] = tuple;
  std::vector<DimLayout> dims;
  for (const auto& factors : dim_tuples) {
    DimLayout& dim = dims.emplace_back();
    for (const auto& [extent, parts, sizes] : factors) {
      dim.push_back(sizes ? sized_factor(from_tuples(parts), *sizes)
                          : chunked_factor(extent, from_tuples(parts)));
    }
  }
  std::vector<Pending> pending;
  for (const auto& [reduce, parts] : pending_tuples)
    pending.push_back({reduce_op_named(reduce), from_tuples(parts)});
  std::optional<Ragged> ragged;
  if (ragged_tuple) {
    const auto& [part, dim_count, units] = *ragged_tuple;
    ragged = {from_tuples({part})[0], dim_count, units};
  }
  LayoutRef layout = Layout::make(std::move(dims), pending, ragged);
  check_fits(*layout, grid);
  return {std::move(layout)};
}

LayoutTuple layout_to_tuple(const LayoutHandle& handle) {
  LayoutTuple tuple;
  auto& [dims, pending, ragged] = tuple;
  for (const DimLayout& dim : handle.layout->dims()) {
    auto& factors = dims.emplace_back();
    for (const Factor& factor : dim) {
      std::optional<Shape> sizes;
      if (factor != chunked_factor(factor.extent, factor.parts)) sizes = sizes_of(factor);
      factors.emplace_back(factor.extent, to_tuples(factor.parts), sizes);
    }
  }
  for (const Pending& next : handle.layout->pending())
    pending.emplace_back(to_string(next.reduce), to_tuples(next.parts));
  if (const auto& split = handle.layout->ragged())
    ragged = {to_tuples({split->part})[0], split->dim_count, split->units};
  return tuple;
}

// Plans a move on a mesh that need not exist, with hosts of eight ranks.
size_t count_messages(const Mesh& grid, const Shape& shape, const py::handle& from,
                      const py::handle& to, int rank) {
  size_t count = 0;
  for (const Step& step :
       plan_reshard(layout_from(to_placements(from), grid, shape),
                    layout_from(to_placements(to), grid, shape), grid, network_of_hosts(8))) {
    count += Routes(step).of(rank).sent.size();
  }
  return count;
}

}  // namespace

Placements to_placements(const py::handle& sequence) {
  if (!py::isinstance<py::sequence>(sequence)) {
    throw py::type_error("expected a Layout, or a list with one placement for each mesh axis");
  }
  Placements placements;
  for (const py::handle item : sequence) {
    if (!py::isinstance<PlacementObject>(item)) {
      throw py::type_error("expected Shardwright's Shard, Replicate, Partial or RaggedShard, not " +
                           std::string(py::repr(py::type::of(item))));
    }
    placements.push_back(item.cast<const PlacementObject&>().placement);
  }
  return placements;
}

py::tuple to_python(const Placements& placements) {
  py::list objects;
  for (const Placement& placement : placements) {
    std::visit([&](const auto& value) { objects.append(ObjectOf(value)); }, placement);
  }
  return {std::move(objects)};
}

void bind_layout(py::module_& module) {
  bind_placements(module);
  py::class_<Mesh>(module, "Grid")
      .def(py::init<std::vector<int>, std::vector<int>, std::vector<std::string>>())
      .def_property_readonly("shape", &Mesh::shape)
      .def_property_readonly("ranks", &Mesh::ranks)
      .def_property_readonly("names", &Mesh::names)
      .def("axis_named", &Mesh::axis_named);
  py::class_<LayoutHandle>(module, "ShapedLayout")
      .def(py::init(&layout_from_tuple))
      .def_static("replicated",
                  [](const Shape& shape) { return LayoutHandle{Layout::replicated(shape)}; })
      .def("on_axes",
           [](const LayoutHandle& self, const std::vector<int>& axes) {
             return LayoutHandle{on_axes(*self.layout, axes)};
           })
      .def("to_tuple", layout_to_tuple)
      .def_property_readonly(
          "largest_local_count",
          [](const LayoutHandle& self) { return self.layout->largest_local_count(); })
      .def("describe", [](const LayoutHandle& self, const Mesh& grid) {
        return to_string(*self.layout, grid);
      });
  module.def("count_messages", count_messages);
}

}  // namespace shardwright::bindings
