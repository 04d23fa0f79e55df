// What `parallelize` and `forward_backward` are made of.

#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/estimate/inner_work.h"
#include "shardwright/core/estimate/operator_work.h"
#include "shardwright/core/loss/tile_sizes.h"
#include "shardwright/core/search/sample_mixing.h"
#include "shardwright/core/search/token_mixing.h"
#include "shardwright/runtime/dispatch/capture.h"
#include "shardwright/runtime/dispatch/foreign_kernel.h"
#include "shardwright/runtime/head/deferred_head.h"
#include "shardwright/runtime/head/deferred_scores.h"
#include "shardwright/runtime/kernels/loss_parallel.h"
#include "shardwright/runtime/kernels/random.h"
#include "shardwright/runtime/kernels/seeding.h"
#include "shardwright/runtime/kernels/wide_products.h"
#include "shardwright/runtime/parallel/accumulation.h"
#include "shardwright/runtime/parallel/gradient_reducer.h"

namespace shardwright::bindings {
namespace {

// The mesh's first axis holds the replicas, and their ranks of cp.
std::shared_ptr<GradientReducer> make_reducer(const DeviceMesh& mesh, const Settings& settings,
                                              bool has_own_batches) {
  const AxisPart replicas = mesh.grid().whole_axis(0);
  const char* const main_axis = main_fusion_axis(mesh.grid());
  return std::make_shared<GradientReducer>(
      mesh, Parts{replicas},
      GradientReducer::Options{
          kBucketBytes, fusion_along("dp", main_axis, settings),
          fusion_along("tp", main_axis, settings), settings.value_or("gradient_fp32_sync", true),
          settings.value_or<int64_t>("grad_accumulation_step", 1), has_own_batches,
          settings.value_or("gradients_mean", false) ? replicas.size : 1.0});
}

// The indices of the nodes that read each parameter.
std::vector<std::vector<size_t>> uses_of_parameters(const Graph& graph) {
  std::vector<std::vector<size_t>> uses(
      std::ranges::count_if(graph.values, &Graph::Value::is_parameter));
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const int value : graph.nodes[node].operands) {
      if (graph.values[value].is_parameter) uses[value].push_back(node);
    }
  }
  return uses;
}

template <bool Graph::Node::* kMark>
std::vector<size_t> nodes_marked(const Graph& graph) {
  std::vector<size_t> marked;
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    if (graph.nodes[node].*kMark) marked.push_back(node);
  }
  return marked;
}

// Whether attention over rows of this length has a weight for each pair of tokens.
bool keeps_scores(const Graph& graph, int64_t length) {
  return std::ranges::any_of(graph.nodes, [&](const Graph::Node& node) {
    if (!node.operator_name().ends_with("softmax")) return false;
    const Shape& shape = node.call.shape(0);
    return shape.size() > 2 && shape.back() >= length && shape[shape.size() - 2] == length;
  });
}

// Random numbers must not depend on the layout, and a loss must tell what it divides by.
bool needs_dispatch_before(const Graph& graph, int64_t end) {
  return std::ranges::any_of(graph.nodes, &Graph::Node::is_random) ||
         std::any_of(graph.nodes.begin(), graph.nodes.begin() + end, [](const Graph::Node& node) {
           return node.name == "aten::cross_entropy_loss" || node.name == "aten::nll_loss_nd";
         });
}

void add_kernel(Scope<Capture>& capture, const std::string& name,
                const std::optional<Signature>& signature, const std::vector<at::Tensor>& operands,
                const std::vector<at::Tensor>& results, bool is_causal,
                const std::optional<InnerWork>& work) {
  Call call = call_on(operands);
  call.arguments = {{"is_causal", int64_t{is_causal ? 1 : 0}}};
  Graph::Node node{name, std::move(call), signature};
  if (work) node.inner_work = std::make_shared<const InnerWork>(*work);
  capture.get().add(std::move(node), operands, results);
}

std::vector<std::optional<std::pair<int, int64_t>>> as_pairs(
    const std::vector<std::optional<SampleDim>>& dims) {
  std::vector<std::optional<std::pair<int, int64_t>>> pairs;
  pairs.reserve(dims.size());
  for (const std::optional<SampleDim>& found : dims)
    pairs.push_back(found ? std::optional(std::pair(found->dim, found->outer)) : std::nullopt);
  return pairs;
}

std::vector<int> written_values(const Graph::Node& node) {
  std::vector<int> written;
  // Frozen batch norm only reads its statistics.
  if (node.call.integer("training") == 0) return written;
  for (size_t index = 0; index < node.operands.size(); ++index) {
    if (node.call.operands[index].written) written.push_back(node.operands[index]);
  }
  return written;
}

void bind_capture(py::module_& module) {
  py::enum_<Capture::Role>(module, "Role")
      .value("PARAMETER", Capture::Role::kParameter)
      .value("BATCH", Capture::Role::kBatch)
      .value("OTHER", Capture::Role::kOther);
  py::class_<Signature>(module, "Signature").def(py::init(&foreign_signature));
  module.def("run_foreign_kernel", run_foreign_kernel, Unlocked());
  using PassFigures = std::array<double, 4>;
  py::class_<InnerWork>(module, "InnerWork")
      .def(py::init([](const PassFigures& forward, const PassFigures& backward, int element_size,
                       double kept_bytes, double scratch_bytes) {
        const auto pass_of = [](const PassFigures& own) {
          return InnerWork::Pass{own[0], own[1], own[2], own[3]};
        };
        return InnerWork{pass_of(forward), pass_of(backward), element_size, kept_bytes,
                         scratch_bytes};
      }))
      .def("extrapolated", extrapolated);
  module.attr("FEWEST_FUSED_CLASSES") = kFewestFusedClasses;
  module.attr("FEWEST_FUSED_LOGITS") = kFewestFusedLogits;
  py::class_<Graph::Node>(module, "Node")
      .def_readonly("operands", &Graph::Node::operands)
      .def_readonly("results", &Graph::Node::results)
      .def_readonly("name", &Graph::Node::name)
      .def_readonly("is_view", &Graph::Node::is_view)
      .def_property_readonly("written", written_values)
      .def("integer", [](const Graph::Node& node, const std::string& name) {
        return node.call.integer(name);
      });
  py::class_<Graph>(module, "Graph")
      .def_readonly("nodes", &Graph::nodes)
      .def("random_nodes", nodes_marked<&Graph::Node::is_random>)
      .def("nodes_that_read_data", nodes_marked<&Graph::Node::needs_data>)
      .def("row_flops",
           [](const Graph& graph, const ModuleCalls& calls) {
             const RowFlops flops = count_row_flops(find_usage(graph, calls));
             return std::pair(flops.with_weights, flops.between_activations);
           })
      .def("follow_rows",
           [](const Graph& graph, std::map<int, int> growing_dims, std::vector<int> row_numbers) {
             const RowFlow flow =
                 follow_rows(graph, {std::move(growing_dims), std::move(row_numbers)});
             return std::tuple(as_pairs(flow.dims), flow.is_crossed, flow.reads);
           })
      .def("is_real",
           [](const Graph& graph, size_t value) {
             return graph.values.at(value).type.kind >= NumberKind::kFloating;
           })
      .def("follow_tokens",
           [](const Graph& graph, int input) {
             const TokenFlow flow = follow_tokens(graph, input);
             return std::pair(flow.reaches_attention, flow.mixing);
           })
      .def("work_within", work_within)
      .def("mark_float8",
           [](Graph& graph, size_t value) { graph.values.at(value).is_float8 = true; })
      .def("keeps_scores", keeps_scores)
      .def("expert_parameters", &Graph::expert_parameters)
      .def("needs_dispatch_before", needs_dispatch_before)
      .def("uses_of_parameters", uses_of_parameters)
      .def("node_count", [](const Graph& graph) { return graph.nodes.size(); })
      .def("shape_of",
           [](const Graph& graph, size_t value) { return graph.values.at(value).type.shape; });
  bind_scope<Capture>(module, "Capture")
      .def(py::init<const DeviceMesh&>())
      .def("tracing_tensor",
           [](Scope<Capture>& self, const at::Tensor& tensor, Capture::Role role, bool keep_data) {
             return self.get().tracing_tensor(tensor, role, keep_data);
           })
      .def("value_of", [](Scope<Capture>& self,
                          const at::Tensor& tensor) { return self.get().known_value_of(tensor); })
      .def("add_kernel", add_kernel, py::arg("name"), py::arg("signature"), py::arg("operands"),
           py::arg("results"), py::arg("is_causal"), py::arg("work") = py::none())
      .def("sample_dims",
           [](Scope<Capture>& self, const std::vector<int>& values) {
             return as_pairs(find_sample_dims(self.get().graph(), values));
           })
      .def("node_count", [](Scope<Capture>& self) { return self.get().graph().nodes.size(); })
      .def("graph", [](Scope<Capture>& self) { return self.get().graph(); });
}

}  // namespace

void bind_parallel(py::module_& module) {
  bind_capture(module);
  py::class_<GradientReducer, GradientSync, std::shared_ptr<GradientReducer>>(module,
                                                                              "GradientReducer")
      .def(py::init(&make_reducer))
      .def("hold_back", &GradientReducer::hold_back)
      .def("watch", &GradientReducer::watch, Unlocked());
  module.def("check_fusion",
             [](const Settings& settings, const std::string& main_axis, const Shape& bytes) {
               for (const char* axis : {"dp", "tp"})
                 assign_buckets(fusion_along(axis, main_axis, settings), bytes);
             });
  py::enum_<Seeding>(module, "Seeding")
      .value("MICRO_BATCH", Seeding::kMicroBatch)
      .value("WHOLE", Seeding::kWhole);
  module.def("marked_seed", marked_seed);
  module.def("key_plain_draws", key_plain_draws);
  const py::class_<MicroBatchRandomness, std::shared_ptr<MicroBatchRandomness>> randomness(
      module, "MicroBatchRandomness");
  module.def("key_plain_call", key_plain_call);
  module.def("pass_gradients_on", pass_gradients_on, Unlocked());
  module.def("deferred_linear", deferred_linear, Unlocked());
  module.def("is_deferred", [](const at::Tensor& tensor) {
    const DeferredScores* scores = DeferredScores::of(tensor);
    return scores != nullptr && !scores->is_complete();
  });
  module.def("widen_products_of", widen_products_of);
  bind_scope<WideProductsEverywhere>(module, "WideProductsEverywhere").def(py::init<>());
  bind_scope<LabelCounter>(module, "LabelCounter")
      .def(py::init<>())
      .def("saw_only_means", [](Scope<LabelCounter>& self) { return self.get().saw_only_means; })
      .def("last_loss", [](Scope<LabelCounter>& self) { return self.get().last_loss; })
      .def("counts", [](Scope<LabelCounter>& self) { return self.get().counts; });
}

}  // namespace shardwright::bindings
