// Context and expert parallel.

#include <ATen/TensorOperators.h>
#include <pybind11/functional.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/utils/pybind.h>

#include "shardwright/bindings/bindings.h"
#include "shardwright/core/context/exchanges.h"
#include "shardwright/core/context/split.h"
#include "shardwright/core/rules/call.h"
#include "shardwright/runtime/comm/step_context.h"
#include "shardwright/runtime/context/attention.h"
#include "shardwright/runtime/context/sequence_layers.h"
#include "shardwright/runtime/experts/layer.h"
#include "shardwright/runtime/tensor/convert.h"

namespace shardwright::bindings {
namespace {

LayoutRef split_along(const LayoutRef& layout, size_t dim, const Parts& parts) {
  std::vector<DimLayout> dims = layout->dims();
  dims.at(dim) = split_further(dims.at(dim), parts);
  return Layout::make(std::move(dims));
}

void bind_sequence_layers(py::module_& module) {
  py::class_<HeadedTensor>(module, "HeadedTensor").def(py::init<at::Tensor, int, int>());
  module.def("has_split_tokens", has_split_tokens);
  module.def("deal_out_heads", deal_out_heads, Unlocked());
  module.def("shared_by_heads", shared_by_heads);
  module.def("collect_heads", collect_heads, Unlocked());
  module.def("split_over_context", split_over_context, Unlocked());
  module.def("with_earlier_tokens", with_earlier_tokens, Unlocked());
  for (const auto& [function, name] : {std::pair("mark_fetched_edge", exchange::kFetchEdge),
                                       std::pair("mark_dropped_edge", exchange::kDropEdge),
                                       std::pair("mark_window", exchange::kWindow)}) {
    module.def(function, [name](const at::Tensor& tensor, int tokens, int64_t reach) {
      return marked(tensor, name, tokens, reach);
    });
  }
}

void bind_context(py::module_& module) {
  bind_sequence_layers(module);
  using Block = std::function<at::Tensor(int64_t, int64_t, int64_t, int64_t)>;
  using Spans = std::optional<std::tuple<at::Tensor, at::Tensor, std::optional<int64_t>>>;
  py::class_<AttentionMask>(module, "AttentionMask")
      .def(py::init([](const Block& block, const Spans& spans) {
        return AttentionMask(
            [block](Range queries, Range keys) {
              return block(queries.begin, queries.end, keys.begin, keys.end);
            },
            spans ? std::optional(std::make_from_tuple<AttentionMask::Spans>(*spans))
                  : std::nullopt);
      }));
  module.def("is_in_context",
             [](const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
               return is_in_context({query, key, value});
             });
  module.def(
      "attend_in_context",
      [](const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
         AttentionMask& mask, double dropout, std::optional<double> scale,
         std::optional<double> cap, const std::optional<at::Tensor>& sinks) {
        return attend_in_context({query, key, value}, mask, dropout, scale, {cap, sinks});
      },
      Unlocked());
  module.def(
      "split_tokens",
      [](const at::Tensor& tensor, const DeviceMesh& mesh) {
        const LayoutRef now = layout_of(tensor);
        const Parts context = mesh.context().parts();
        if (now->ragged() || !now->pending().empty() || overlap(now->split_parts(), context))
          return tensor;
        return redistribute(tensor, mesh, split_along(now, 1, context));
      },
      Unlocked());
}

void bind_experts(py::module_& module) {
  module.def(
      "run_experts",
      [](std::string name, int64_t layer, bool is_transposed, std::pair<int64_t, int64_t> features,
         std::function<at::Tensor(const at::Tensor&)> gate,
         const std::vector<std::pair<int64_t, double>>& adapters,
         const std::vector<at::Tensor>& operands, const std::optional<at::Tensor>& is_real) {
        ExpertLayer own{std::move(name), is_transposed, features.first, features.second,
                        std::move(gate)};
        for (const auto& [product, scale] : adapters) own.adapters.push_back({product, scale});
        const ExpertsResult result = run_experts(own, operands, is_real.value_or(at::Tensor()));
        StepContext* step = StepContext::current();
        const bool is_recomputed = torch::autograd::get_current_graph_task_id() != -1;
        if (step != nullptr && !step->is_filler && !is_recomputed && result.load.defined()) {
          at::Tensor& load = step->expert_loads[layer];
          load = load.defined() ? load + result.load : result.load;
        }
        return result.tokens;
      },
      Unlocked());
  module.def("deal_out_experts", [](const LayoutHandle& handle, const NamedDegrees& degrees) {
    return LayoutHandle{split_along(handle.layout, 0, degrees_from(degrees).expert_parts())};
  });
  // Those whose collectives depend on this rank's, if replicas run apart or if they do not.
  module.def("ranks_in_step", [](const DeviceMesh& mesh, const NamedDegrees& degrees,
                                 bool run_apart) {
    const Parts replicas = run_apart ? mesh.replica_parts_in({mesh.grid().whole_axis(0)}) : Parts{};
    const Parts apart = required(without(replicas, degrees_from(degrees).expert_parts()));
    return mesh.grid().ranks_along(mesh.grid().parts_besides(apart), mesh.coordinate());
  });
}

}  // namespace

void bind_spreading(py::module_& module) {
  bind_context(module);
  bind_experts(module);
}

}  // namespace shardwright::bindings
