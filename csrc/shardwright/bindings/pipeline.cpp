// The pipeline's executor.

#include <ATen/Functions.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/runtime/pipeline/executor.h"

namespace shardwright::bindings {
namespace {

// A schedule, checked, with one rank's program.
struct RankProgram {
  Schedule schedule;
  Instructions program;
};

RankProgram make_rank_program(const Schedule& schedule, const StageCosts& costs, int rank) {
  return {schedule, order_transfers(schedule, costs).at(rank)};
}

template <typename Result, typename... Arguments>
Result call_method(const py::object& work, const char* name, Arguments&&... arguments) {
  const py::gil_scoped_acquire lock;
  // A backward pass that raised has left its error set. The executor holds a copy.
  PyErr_Clear();
  return work.attr(name)(std::forward<Arguments>(arguments)...).template cast<Result>();
}

// `work` has the methods of PipelineExecutor::Step.
std::vector<double> run_step(PipelineExecutor& executor, const RankProgram& own,
                             const py::object& work,
                             std::optional<std::vector<int>> lockstep_ranks) {
  const auto forward = [&](const Action& action, StageMessage input) {
    const py::gil_scoped_acquire lock;
    auto [tensors, note] = call_method<std::pair<std::vector<at::Tensor>, std::string>>(
        work, "forward", Action(action), std::move(input.tensors), py::bytes(input.note));
    return StageMessage{.tensors = std::move(tensors), .note = std::move(note)};
  };
  const PipelineExecutor::Step step{
      forward, [&](Action action) { call_method<void>(work, "begin", action); },
      [&](Action action) { call_method<void>(work, "end", action); },
      [&] { return call_method<std::vector<double>>(work, "totals"); }, std::move(lockstep_ranks)};
  try {
    const py::gil_scoped_release unlocked;
    return executor.run(own.schedule, own.program, step);
  } catch (python_error& error) {
    error.restore();
    throw py::error_already_set();
  }
}

// It has a shape and a type, and stands for a tensor of another stage.
at::Tensor make_shape_only(const DeviceMesh& mesh, const Shape& shape, const Shape& strides,
                           at::ScalarType type) {
  return wrap_replicated(at::empty_strided(shape, strides, at::dtype(type).device(at::kMeta)), mesh,
                         mesh.device());
}

}  // namespace

void bind_pipeline(py::module_& module) {
  py::enum_<PipelineTransport>(module, "PipelineTransport")
      .value("plain", PipelineTransport::kPlain)
      .value("batched", PipelineTransport::kBatched)
      .value("edges", PipelineTransport::kEdges);
  py::class_<RankProgram>(module, "RankProgram")
      .def(py::init(&make_rank_program))
      .def_readonly("schedule", &RankProgram::schedule);
  py::class_<PipelineExecutor>(module, "PipelineExecutor")
      .def(py::init([](const DeviceMesh& own_mesh, std::vector<int> ranks,
                       std::vector<int> rank_of_stage, PipelineTransport transport,
                       std::vector<int> finishing_ranks) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<PipelineExecutor>(
            PipelineExecutor::Setup{&own_mesh, std::move(ranks), std::move(rank_of_stage),
                                    transport, std::move(finishing_ranks)});
      }))
      .def("run", run_step)
      .def("measured", &PipelineExecutor::measured);
  module.def("check_pipeline_ranks", check_pipeline_ranks);
  module.def("make_shape_only", make_shape_only);
  module.def("is_shape_only", [](const at::Tensor& tensor) {
    const DistributedImpl* impl = distributed_impl(tensor);
    return impl != nullptr && impl->is_shape_only();
  });
}

}  // namespace shardwright::bindings
