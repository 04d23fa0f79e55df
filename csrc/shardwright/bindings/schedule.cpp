// Pipeline schedules as data.

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/schedule/patterns.h"
#include "shardwright/core/schedule/search.h"
#include "shardwright/core/step/transfers.h"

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
        order_transfers(schedule, StageCosts(schedule.stage_count()));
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

}  // namespace

void bind_schedule(py::module_& module) {
  bind_timelines(module);
  bind_schedules(module);
}

}  // namespace shardwright::bindings
