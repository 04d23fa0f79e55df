// Binds the planner of whole jobs: its requests and its answers.

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/planner/describe.h"
#include "shardwright/core/planner/poor_splits.h"
#include "shardwright/core/planner/pricer.h"
#include "shardwright/core/planner/search.h"

namespace shardwright::bindings {
namespace {

NamedDegrees named(const Degrees& degrees) {
  return {{"dp", degrees.dp}, {"fsdp", degrees.fsdp}, {"tp", degrees.tp},
          {"pp", degrees.pp}, {"cp", degrees.cp},     {"ep", degrees.ep}};
}

std::vector<LayoutHandle> handles_of(const std::vector<LayoutRef>& layouts) {
  std::vector<LayoutHandle> handles;
  handles.reserve(layouts.size());
  for (const LayoutRef& layout : layouts) handles.push_back({layout});
  return handles;
}

void bind_degrees(py::module_& module) {
  module.def(
      "degrees_matching",
      [](const std::string& text, int rank_count, int most_cp, int most_ep) {
        std::vector<NamedDegrees> all;
        for (const Degrees& degrees : degrees_matching(text, rank_count, {most_cp, most_ep}))
          all.push_back(named(degrees));
        return all;
      },
      py::arg("text"), py::arg("rank_count"), py::arg("most_cp") = 1, py::arg("most_ep") = 1);
  module.def("describe_degrees",
             [](const NamedDegrees& degrees) { return to_string(degrees_from(degrees)); });
  module.def("usual_micro_batch", usual_micro_batch);
}

void bind_request(py::module_& module) {
  py::enum_<Splitter>(module, "Splitter")
      .value("megatron", Splitter::kMegatron)
      .value("annotations", Splitter::kAnnotations)
      .value("propagation", Splitter::kPropagation)
      .value("dynamic_programming", Splitter::kDynamic)
      .value("recursive_programming", Splitter::kRecursive);
  py::class_<JobRequest>(module, "JobRequest")
      .def(py::init<>())
      .def(py::init<const JobRequest&>())
      .def("set_degrees",
           [](JobRequest& self, const std::vector<NamedDegrees>& all) {
             self.degrees.clear();
             for (const NamedDegrees& degrees : all) self.degrees.push_back(degrees_from(degrees));
           })
      .def("set_order",
           [](JobRequest& self, const std::array<std::string, 4>& names) {
             Order& order = self.order.emplace();
             for (size_t index = 0; index < order.size(); ++index)
               order[index] = static_cast<Axis>(std::ranges::find(kAxisNames, names[index]) -
                                                kAxisNames.begin());
           })
      .def_readwrite("cluster", &JobRequest::cluster)
      .def_readwrite("row_count", &JobRequest::row_count)
      .def_readwrite("main_value", &JobRequest::main_value)
      .def_readwrite("memory_limit", &JobRequest::memory_limit)
      .def_readwrite("splitter", &JobRequest::splitter)
      .def_readwrite("sequence_parallel", &JobRequest::sequence_parallel)
      .def_readwrite("context_method", &JobRequest::context_method)
      .def_readwrite("head_ways", &JobRequest::head_ways)
      .def_readwrite("is_context_open", &JobRequest::is_context_open)
      .def_readwrite("zero_stage", &JobRequest::zero_stage)
      .def_readwrite("micro_batch", &JobRequest::micro_batch)
      .def_readwrite("takes_usual_micro_batch", &JobRequest::takes_usual_micro_batch)
      .def_readwrite("keeps_share_whole", &JobRequest::keeps_share_whole)
      .def_readwrite("loss_row_bytes", &JobRequest::loss_row_bytes)
      .def_readwrite("frozen_bytes_per_element", &JobRequest::frozen_bytes_per_element)
      .def_readwrite("frozen_pass_count", &JobRequest::frozen_pass_count)
      .def_readwrite("generation_bytes", &JobRequest::generation_bytes)
      .def_readwrite("keeps_weights_gathered", &JobRequest::keeps_weights_gathered)
      .def_readwrite("schedules", &JobRequest::schedules)
      .def_readwrite("own_schedule", &JobRequest::own_schedule)
      .def_readwrite("stages_per_rank", &JobRequest::stages_per_rank)
      .def_readwrite("takes_usual_stage_count", &JobRequest::takes_usual_stage_count)
      .def_readwrite("encoder_end", &JobRequest::encoder_end)
      .def_readwrite("cuts", &JobRequest::cuts)
      .def_readwrite("stage_modules", &JobRequest::stage_modules)
      .def_readwrite("recomputed", &JobRequest::recomputed)
      .def_readwrite("is_selective", &JobRequest::is_selective)
      .def_readwrite("may_recompute", &JobRequest::may_recompute)
      .def_readwrite("is_always_sharded", &JobRequest::is_always_sharded)
      .def_readwrite("stored_size", &JobRequest::stored_size)
      .def_readwrite("frozen_stored_size", &JobRequest::frozen_stored_size)
      .def_readwrite("summed_size", &JobRequest::summed_size)
      .def_readwrite("offloads_parameters", &JobRequest::offloads_parameters)
      .def_readwrite("offloads_activations", &JobRequest::offloads_activations)
      .def_readwrite("loss_chunk", &JobRequest::loss_chunk);
}

void bind_model_parts(py::module_& module) {
  py::class_<ModuleCall>(module, "ModuleCall")
      .def(py::init([](std::string path, int parent, std::pair<int64_t, int64_t> nodes,
                       std::vector<int> inputs, std::vector<int> outputs, bool has_state,
                       bool is_block, bool is_checkpointed) {
        return ModuleCall{std::move(path),
                          parent,
                          {nodes.first, nodes.second},
                          std::move(inputs),
                          std::move(outputs),
                          has_state,
                          is_block,
                          is_checkpointed};
      }));
  module.def("calls_of_stage_modules", calls_of_stage_modules);
  py::class_<Constraint>(module, "Constraint")
      .def(py::init([](int value, std::pair<int64_t, int64_t> nodes, const LayoutHandle& layout,
                       int call, bool is_output, int index) {
        return Constraint{value, {nodes.first, nodes.second}, layout.layout, call, is_output,
                          index};
      }))
      .def_property_readonly("layout",
                             [](const Constraint& self) { return LayoutHandle{self.layout}; })
      .def_readonly("call", &Constraint::call)
      .def_readonly("is_output", &Constraint::is_output)
      .def_readonly("index", &Constraint::index);
  py::class_<Annotations>(module, "Annotations")
      .def(py::init(
          [](const std::map<int, LayoutHandle>& parameters, std::vector<Constraint> constraints) {
            Annotations annotations{{}, std::move(constraints)};
            for (const auto& [value, handle] : parameters)
              annotations.parameters[value] = handle.layout;
            return annotations;
          }));
  py::class_<CallPort>(module, "CallPort")
      .def_readonly("call", &CallPort::call)
      .def_readonly("is_output", &CallPort::is_output)
      .def_readonly("index", &CallPort::index);
  py::class_<Crossings>(module, "Crossings")
      .def_readonly("sent", &Crossings::sent)
      .def_readonly("parameters_read", &Crossings::parameters_read)
      .def_readonly("inner_calls", &Crossings::inner_calls);
  module.def("crossings_of", crossings_of);
  py::class_<ModelStage>(module, "ModelStage")
      .def_readonly("modules", &ModelStage::modules)
      .def_readonly("recomputed", &ModelStage::recomputed)
      .def_readonly("fixed_bytes", &ModelStage::fixed_bytes);
}

// What is shown of every plan.
py::dict summary_of(const Estimate& estimate) {
  using namespace py::literals;
  const Candidate& candidate = estimate.candidate;
  py::list order;
  for (const Axis axis : candidate.arrangement.order)
    order.append(kAxisNames[static_cast<size_t>(axis)]);
  py::list seconds;
  for (const Seconds& own : estimate.seconds) {
    seconds.append(py::dict(
        "computation"_a = own.computation, "recomputation"_a = own.recomputation,
        "first_pass"_a = own.first_pass, "frozen_models"_a = own.frozen_models,
        "tensor_parallel"_a = own.tensor_parallel, "context_parallel"_a = own.context_parallel,
        "expert_parallel"_a = own.expert_parallel, "data_parallel"_a = own.data_parallel,
        "bubble"_a = own.bubble, "optimizer"_a = own.optimizer));
  }
  const auto any_rank_has = [&](double Memory::* part) {
    return std::ranges::max(estimate.memory, {}, part).*part > 0;
  };
  py::list memory;
  for (const Memory& own : estimate.memory) {
    const py::dict parts("weights"_a = own.weights, "gradients"_a = own.gradients,
                         "optimizer"_a = own.optimizer, "activations"_a = own.activations,
                         "scratch"_a = own.scratch, "reserved"_a = own.reserved);
    if (any_rank_has(&Memory::frozen_models)) parts["frozen models"] = own.frozen_models;
    if (any_rank_has(&Memory::generation)) parts["generation"] = own.generation;
    memory.append(parts);
  }
  py::list costs;
  for (const StageChoice& stage : estimate.staging.stages) {
    const StageCost& cost = stage.cost;
    costs.append(py::make_tuple(cost.forward, cost.input_gradient, cost.weight_gradient,
                                cost.transfer, cost.activations, cost.weight_activations));
  }
  return py::dict(
      "degrees"_a = named(candidate.arrangement.degrees), "order"_a = order,
      "head_ways"_a = candidate.arrangement.head_ways, "splitting"_a = candidate.split->name,
      "zero_stage"_a = candidate.zero_stage, "micro_batch"_a = candidate.micro_batch,
      "micro_batch_count"_a = candidate.micro_batch_count, "schedule"_a = candidate.schedule,
      "rank_of_stage"_a = estimate.rank_of_stage, "stage_costs"_a = costs,
      "is_selective"_a = estimate.is_selective,
      "recomputed_count"_a = std::ranges::count(estimate.is_recomputed, true),
      "excess_bytes"_a = estimate.score.excess_bytes, "seconds"_a = seconds, "memory"_a = memory);
}

// Estimates borrow the model.
struct Answer {
  std::shared_ptr<PlannedModel> model;
  JobRequest request;
  Ranking ranking;

  const Estimate& best() const { return ranking.estimates[0]; }
};

void bind_answers(py::module_& module) {
  py::class_<PlannedModel, std::shared_ptr<PlannedModel>>(module, "PlannedModel")
      .def(py::init<Graph, ModuleCalls, std::map<int, Annotations>, const Software&>(), Unlocked())
      .def(
          "search",
          [](const std::shared_ptr<PlannedModel>& self, const JobRequest& request) {
            return Answer{self, request, search_job(*self, request)};
          },
          Unlocked());
  py::class_<Answer>(module, "Answer")
      .def_property_readonly("candidate_count",
                             [](const Answer& self) { return self.ranking.candidate_count; })
      .def("summaries",
           [](const Answer& self) {
             py::list all;
             for (const Estimate& estimate : self.ranking.estimates)
               all.append(summary_of(estimate));
             return all;
           })
      .def("layouts",
           [](const Answer& self) {
             return handles_of(self.best().candidate.split->plan.parameters);
           })
      .def("constraints",
           [](const Answer& self) { return self.best().candidate.split->plan.constraints; })
      .def("stages", [](const Answer& self) { return stages_of(self.best()); })
      .def("operators",
           [](const Answer& self) {
             return operators_of(self.model->usage(), *self.best().candidate.split);
           })
      .def(
          "poor_splits",
          [](const Answer& self) {
            PlannedModel& model = *self.model;
            const auto usual = model.megatron(self.best().candidate.arrangement.degrees.tp,
                                              self.request.cluster.network);
            py::list all;
            for (const auto& [path, reason] : find_poor_splits(model.usage(), model.ties(), *usual))
              all.append(py::make_tuple(path, reason));
            return all;
          })
      .def("collectives", [](const Answer& self, int rank, const decltype(Holdings::sites)& sites,
                             const decltype(Holdings::by_stage)& by_stage,
                             const Settings& settings) {
        py::list all;
        for (const auto& [kind, ranks, bytes, count, degree] : price_collectives(
                 self.model->usage(), self.request, self.best(), {sites, by_stage}, settings, rank))
          all.append(py::make_tuple(kind, py::tuple(py::cast(ranks)), bytes, count, degree));
        return all;
      });
}

}  // namespace

Degrees degrees_from(const NamedDegrees& degrees) {
  return {degrees.at("dp"), degrees.at("tp"), degrees.at("fsdp"),
          degrees.at("pp"), degrees.at("cp"), degrees.at("ep")};
}

void bind_planner(py::module_& module) {
  bind_degrees(module);
  bind_request(module);
  bind_model_parts(module);
  bind_answers(module);
}

}  // namespace shardwright::bindings
