// The pipeline's executor.

#include <ATen/Functions.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/runtime/pipeline/executor.h"

namespace shardwright::bindings {
namespace {

// A schedule, checked, with one rank's program.
struct RankProgram {
  Schedule schedule;
  Program program;
};

RankProgram make_rank_program(const Schedule& schedule, const StageCosts& costs, int rank) {
  return {schedule, make_programs(schedule, costs).at(rank)};
}

// `work` has the methods of PipelineExecutor::Step.
std::vector<double> run_step(PipelineExecutor& executor, const RankProgram& own,
                             const py::object& work,
                             std::optional<std::vector<int>> lockstep_ranks) {
  const auto forward = [&](const Action& action, Parcel input) {
    const py::gil_scoped_acquire lock;
    auto [tensors, note] =
        work.attr("forward")(action, std::move(input.tensors), py::bytes(input.note))
            .cast<std::pair<std::vector<at::Tensor>, std::string>>();
    return Parcel{.tensors = std::move(tensors), .note = std::move(note)};
  };
  const PipelineExecutor::Step step{
      forward, work.attr("begin").cast<std::function<void(Action)>>(),
      work.attr("end").cast<std::function<void(Action)>>(),
      work.attr("totals").cast<std::function<std::vector<double>()>>(), std::move(lockstep_ranks)};
  const py::gil_scoped_release unlocked;
  return executor.run(own.schedule, own.program, step);
}

// It has a shape and a type, and stands for a tensor of another stage.
at::Tensor make_ghost(const DeviceMesh& mesh, const Shape& shape, const Shape& strides,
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
  module.def("make_ghost", make_ghost);
  module.def("is_ghost", [](const at::Tensor& tensor) {
    const DistributedImpl* impl = distributed_impl(tensor);
    return impl != nullptr && impl->is_shape_only();
  });
}

}  // namespace shardwright::bindings
