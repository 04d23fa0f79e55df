// What lets a block run on plain tensors, be recorded, or overlap its products with transfers, and
// what notices its writes.

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <deque>

#include "shardwright/bindings/bindings.h"
#include "shardwright/runtime/tensor/aliases.h"
#include "shardwright/runtime/tensor/move_operator.h"
#include "shardwright/runtime/tensor/overlap.h"
#include "shardwright/runtime/tensor/write_watch.h"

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

struct WriteWatches {
  explicit WriteWatches(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) watches.emplace_back(tensor).follow_aliases(true);
  }

  std::deque<WriteWatch> watches;
};

// Null for what is no tensor, and for one whose class does its own dispatch, as a fake tensor's
// does.
const at::Tensor* ordinary_tensor(const py::handle& object) {
  if (!THPVariable_Check(object.ptr())) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  return tensor.key_set().has(c10::DispatchKey::Python) ? nullptr : &tensor;
}

void note_data(const py::handle& original, const py::handle& data) {
  const at::Tensor* tensor = ordinary_tensor(original);
  const at::Tensor* alias = ordinary_tensor(data);
  if (tensor == nullptr || alias == nullptr) return;
  if (!tensor->is_meta()) {
    WriteWatch::note_data(*alias);
  } else if (!tensor->is_inference()) {
    // The count is all that remains of a write on meta.
    alias->unsafeGetTensorImpl()->set_version_counter(
        tensor->unsafeGetTensorImpl()->version_counter());
  }
}

void bind_write_watches(py::module_& module) {
  bind_scope<WriteWatches>(module, "WriteWatches")
      .def(py::init<std::vector<at::Tensor>>())
      .def("written", [](Scope<WriteWatches>& self) {
        std::vector<bool> written;
        for (WriteWatch& watch : self.get().watches) written.push_back(watch.is_written());
        return written;
      });
  module.def("note_data", note_data);
  module.def("note_array", [](const py::handle& object) {
    if (const at::Tensor* tensor = ordinary_tensor(object)) WriteWatch::note_array(*tensor);
  });
}

}  // namespace

void bind_blocks(py::module_& module) {
  bind_write_watches(module);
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
