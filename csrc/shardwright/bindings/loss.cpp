// Following a loss through one micro-batch.

#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/runtime/loss/tracker.h"

namespace shardwright::bindings {
namespace {

void bind_tape(py::module_& module) {
  using Input = LossTape::Input;
  py::class_<Input>(module, "TapeInput")
      .def_readonly("piece", &Input::piece)
      .def_readonly("shape", &Input::shape)
      .def_readonly("dtype", &Input::type)
      .def_readonly("dim", &Input::dim)
      .def_readonly("reader", &Input::reader)
      .def_property_readonly("ranges", [](const Input& self) {
        std::vector<std::pair<int64_t, int64_t>> ranges;
        ranges.reserve(self.ranges.size());
        for (const Range& range : self.ranges) ranges.emplace_back(range.begin, range.end);
        return ranges;
      });
  py::class_<LossTape, std::shared_ptr<LossTape>>(module, "LossTape")
      .def("inputs", [](const LossTape& self) { return self.inputs(); })
      .def("call_count", &LossTape::call_count)
      .def("drop_pieces", &LossTape::drop_pieces)
      .def("run", &LossTape::run, Unlocked());
}

}  // namespace

void bind_loss(py::module_& module) {
  bind_tape(module);
  py::class_<LossTracker::Result>(module, "TrackedLoss")
      .def_readonly("term", &LossTracker::Result::term)
      .def_readonly("divisor", &LossTracker::Result::divisor)
      .def_readonly("divides_by_labels", &LossTracker::Result::divides_by_labels)
      .def_readonly("tape", &LossTracker::Result::tape);
  py::class_<LossTracker>(module, "LossTracker")
      .def(py::init<const Shape&, int, int64_t>())
      .def("end_body", &LossTracker::end_body)
      .def("track",
           [](LossTracker& self, const at::Tensor& local, int64_t dim,
              const std::optional<at::Tensor>& whole, bool is_read_only) {
             return self.track(local, dim, whole.value_or(at::Tensor()), is_read_only);
           })
      .def("own_rows", &LossTracker::own_rows)
      .def("local_of", &LossTracker::local_of)
      .def("constants_digest", &LossTracker::constants_digest)
      .def("finish", &LossTracker::finish)
      .def("has_escapes", &LossTracker::has_escapes)
      .def("refusal", &LossTracker::refusal)
      .def("has_met_collective", &LossTracker::has_met_collective)
      .def("needs_whole_pass", &LossTracker::needs_whole_pass);
  bind_scope<LossTracker::Scope>(module, "Tracking").def(py::init<LossTracker*>());
  module.def("is_tracked",
             [](const at::Tensor& tensor) { return tracked_impl(tensor) != nullptr; });
}

}  // namespace shardwright::bindings
