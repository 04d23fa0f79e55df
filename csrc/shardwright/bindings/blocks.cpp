// What lets a block run on plain tensors, be recorded, or overlap its products with transfers.

#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/runtime/tensor/aliases.h"
#include "shardwright/runtime/tensor/move_operator.h"
#include "shardwright/runtime/tensor/overlap.h"

namespace shardwright::bindings {
namespace {

// For a product that is pending over the parts that `target` is split over.
struct ScatterWish {
  ScatterWish(const DeviceMesh* mesh, const LayoutHandle& target, int64_t element_size) {
    const LayoutRef pending = Layout::replicated(target.layout->shape())
                                  ->with_pending({{ReduceOp::kSum, target.layout->split_parts()}});
    const MoveRef move = Move::between(pending, *mesh, target.layout, *mesh);
    const py::gil_scoped_release unlocked;
    if (auto pieces = RowPieces::of(*move, *mesh, element_size))
      pending_reduce_scatter.emplace(move, *pieces);
  }

  std::optional<PendingReduceScatter> pending_reduce_scatter;
};

}  // namespace

void bind_blocks(py::module_& module) {
  module.def("plain_aliases", plain_aliases);
  module.def("take_over_writes", take_over_writes);
  module.def("replicated_alias", replicated_alias);
  bind_scope<MoveRecording>(module, "MoveRecording")
      .def(py::init<>())
      .def("has_missed_calls",
           [](Scope<MoveRecording>& self) { return self.get().has_missed_calls(); });
  bind_scope<ScatterWish>(module, "ScatterWish")
      .def(py::init<const DeviceMesh*, LayoutHandle, int64_t>());
  module.def("least_overlapped_bytes", [] { return RowPieces::least_bytes.load(); });
  module.def("set_least_overlapped_bytes", [](int64_t bytes) { RowPieces::least_bytes = bytes; });
}

}  // namespace shardwright::bindings
