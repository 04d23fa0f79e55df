// Pipeline schedules as data, and the cutting of a model into stages.

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/pipeline/split.h"
#include "shardwright/core/schedule/patterns.h"
#include "shardwright/core/schedule/program.h"
#include "shardwright/core/schedule/search.h"

namespace shardwright::bindings {
namespace {

void bind_timelines(py::module_& module) {
  py::enum_<Work>(module, "Work")
      .value("FORWARD", Work::kForward)
      .value("BACKWARD", Work::kBackward)
      .value("INPUT_GRADIENT", Work::kInputGradient)
      .value("WEIGHT_GRADIENT", Work::kWeightGradient);
  py::class_<Action>(module, "Action")
      .def_readonly("stage", &Action::stage)
      .def_readonly("work", &Action::work)
      .def_readonly("micro_batch", &Action::micro_batch)
      .def("__str__", [](const Action& action) { return to_string(action); });
  py::class_<StageCost>(module, "StageCost")
      .def(py::init<double, double, double, double, double, double>());
  py::class_<TimedAction>(module, "TimedAction")
      .def(py::init<Action, double, double>())
      .def_readonly("action", &TimedAction::action)
      .def_readonly("start", &TimedAction::start)
      .def_readonly("end", &TimedAction::end);
  py::class_<Timeline>(module, "Timeline")
      .def(py::init<std::vector<std::vector<TimedAction>>>())
      .def_readonly("actions", &Timeline::actions)
      .def_readonly("peak_activations", &Timeline::peak_activations)
      .def("makespan", &Timeline::makespan)
      .def("longest_span", &Timeline::longest_span)
      .def("bubble_rate", &Timeline::bubble_rate);
}

void bind_schedules(py::module_& module) {
  py::class_<Schedule>(module, "Schedule")
      .def(py::init([](const std::vector<std::string>& rows) {
        Schedule schedule = parse_schedule(rows);
        make_programs(schedule, StageCosts(schedule.stage_count()));
        return schedule;
      }))
      .def_static("named", named_schedule)
      .def_static(
          "search",
          [](const StageCosts& costs, int micro_batch_count, const std::vector<double>& limits,
             bool steps_overlap) {
            return search_schedule(costs, micro_batch_count, limits,
                                   steps_overlap ? Goal::kLongestSpan : Goal::kMakespan);
          },
          Unlocked())
      .def_readonly("micro_batch_count", &Schedule::micro_batch_count)
      .def_readonly("rank_of_stage", &Schedule::rank_of_stage)
      .def_readonly("actions", &Schedule::actions)
      .def("rows", rows_of)
      .def("without_backward", without_backward)
      .def("simulate", simulate);
  module.def("schedule_names", schedule_names);
  module.def("usual_stages_per_rank", usual_stages_per_rank);
}

SplitRequest make_request(bool has_accelerator, const Mesh& mesh,
                          const std::vector<LayoutHandle>& layouts, double batch_share) {
  SplitRequest request{{has_accelerator ? kAccelerator : kProcessorCore, mesh, {}, batch_share}};
  for (const LayoutHandle& handle : layouts)
    request.workload.parameter_layouts.push_back(handle.layout);
  return request;
}

void bind_splitting(py::module_& module) {
  py::class_<ModuleCall>(module, "ModuleCall")
      .def(py::init([](std::string path, int parent, int64_t begin, int64_t end,
                       std::vector<int> inputs, std::vector<int> outputs, bool has_state,
                       bool is_block) {
        return ModuleCall{std::move(path),    parent,    {begin, end}, std::move(inputs),
                          std::move(outputs), has_state, is_block};
      }));
  py::class_<SplitRequest>(module, "SplitRequest")
      .def(py::init(&make_request))
      .def_readwrite("schedules", &SplitRequest::schedules)
      .def_readwrite("cuts", &SplitRequest::cuts)
      .def_readwrite("pieces", &SplitRequest::pieces)
      .def_readwrite("recomputed", &SplitRequest::recomputed)
      .def_readwrite("may_cut_blocks", &SplitRequest::may_cut_blocks)
      .def_readwrite("rank_bytes", &SplitRequest::rank_bytes)
      .def_readwrite("state_share", &SplitRequest::state_share);
  py::class_<Port>(module, "Port")
      .def_readonly("piece", &Port::piece)
      .def_readonly("is_output", &Port::is_output)
      .def_readonly("index", &Port::index);
  py::class_<ModelStage>(module, "ModelStage")
      .def_readonly("pieces", &ModelStage::pieces)
      .def_readonly("recomputed", &ModelStage::recomputed)
      .def_readonly("sent", &ModelStage::sent)
      .def_readonly("parameters_read", &ModelStage::parameters_read)
      .def_readonly("cost", &ModelStage::cost)
      .def_readonly("fixed_bytes", &ModelStage::fixed_bytes)
      .def_readonly("peak_bytes", &ModelStage::peak_bytes);
  module.def("split_into_stages",
             [](const Graph& graph, const ModuleCalls& calls, const SplitRequest& request) {
               ModelSplit split = split_into_stages(graph, calls, request);
               return std::pair(split.schedule, std::move(split.stages));
             });
  module.def("calls_of_pieces", calls_of_pieces);
}

}  // namespace

void bind_schedule(py::module_& module) {
  bind_timelines(module);
  bind_schedules(module);
  bind_splitting(module);
}

}  // namespace shardwright::bindings
