#include "shardwright/core/cost/estimate.h"

#include <algorithm>

#include "shardwright/core/rules/strategy.h"

namespace shardwright {
namespace {

// "mm" for aten::mm.out.
std::string operator_of(const Graph::Node& node) {
  const size_t colons = node.name.find("::");
  const std::string name = node.name.substr(colons == std::string::npos ? 0 : colons + 2);
  return name.substr(0, name.find('.'));
}

// Zero unless the operator is bound by arithmetic.
double count_flops(const Graph& graph, const Graph::Node& node) {
  if (node.results.empty() || node.results[0] < 0) return 0;
  const std::string name = operator_of(node);
  const Call& call = node.call;
  const auto results = static_cast<double>(element_count(graph.values[node.results[0]].type.shape));
  const auto from_end = [&](int operand, int place) {
    return static_cast<double>(call.shape(operand)[call.dim_count(operand) - place]);
  };
  if (name == "mm" || name == "bmm" || name == "_grouped_mm") return 2 * results * from_end(0, 1);
  if (name == "addmm" || name == "baddbmm") return 2 * results * from_end(1, 1);
  if (name == "scaled_dot_product_attention") return 4 * results * from_end(1, 2);
  if (name != "convolution" || call.shape(1)[0] == 0) return 0;
  return 2 * results * static_cast<double>(element_count(call.shape(1))) /
         static_cast<double>(call.shape(1)[0]);
}

class Estimator {
 public:
  Estimator(const Graph& graph, const Workload& workload) : graph_(graph), workload_(workload) {
    size_t parameter = 0;
    for (const Graph::Value& value : graph.values) {
      states_.push_back({value.is_parameter ? workload.parameter_layouts.at(parameter++)
                                            : Layout::replicated(value.type.shape),
                         static_cast<int>(states_.size()), value.is_parameter, value.is_trained});
    }
  }

  GraphEstimate run() {
    GraphEstimate estimate;
    for (const Graph::Node& node : graph_.nodes) {
      const double share = follow(node);
      estimate.nodes.push_back(cost_of(node, share));
    }
    for (int value = 0; value < std::ssize(states_); ++value)
      estimate.value_bytes.push_back(bytes_of(value));
    return estimate;
  }

 private:
  struct State {
    LayoutRef layout;
    // The value whose memory it views.
    int base = 0;
    // Made from parameters alone, and so no larger for more samples.
    bool is_weight = false;
    bool has_gradient = false;
    bool is_saved = false;
  };

  static double local_share(const Layout& layout) {
    const int64_t count = element_count(layout.shape());
    return count == 0
               ? 1
               : static_cast<double>(layout.largest_local_count()) / static_cast<double>(count);
  }

  double bytes_of(int value) const {
    const State& state = states_[value];
    return static_cast<double>(state.layout->largest_local_count()) *
           graph_.values[value].type.element_size * (state.is_weight ? 1 : workload_.batch_share);
  }

  // Works out the results' states, and returns this rank's share of the arithmetic.
  double follow(const Graph::Node& node) {
    std::vector<LayoutRef> layouts;
    bool is_weight = true;
    bool has_gradient = false;
    for (const int value : node.operands) {
      layouts.push_back(states_[value].layout);
      is_weight = is_weight && states_[value].is_weight;
      has_gradient = has_gradient || states_[value].has_gradient;
    }
    std::optional<Strategy> strategy;
    if (node.signature && std::ranges::any_of(layouts, &Layout::is_split))
      strategy = choose_strategy({node.call, *node.signature, layouts, workload_.mesh});
    for (size_t index = 0; index < node.results.size(); ++index) {
      const int value = node.results[index];
      if (value < 0) continue;
      State& state = states_[value];
      if (strategy) state.layout = strategy->results[index]->with_pending({});
      if (node.is_view) state.base = states_[node.operands[0]].base;
      state.is_weight = is_weight;
      state.has_gradient = has_gradient && graph_.values[value].type.kind >= NumberKind::kFloating;
    }
    double share = 1;
    for (const LayoutRef& layout : strategy ? strategy->operands : std::vector<LayoutRef>{})
      share = std::min(share, local_share(*layout));
    return share * (is_weight ? 1 : workload_.batch_share);
  }

  // Whether the backward pass reads an operand: it does unless the operator is linear in it alone.
  static bool keeps(const Graph::Node& node, size_t index) {
    if (node.is_view) return false;
    if (!node.signature) return true;
    const Signature::Operand& operand = node.signature->operands[index];
    return operand.is_read &&
           (operand.linearity == Linearity::kNone ||
            (operand.linearity == Linearity::kScaled && node.operands.size() > 1));
  }

  double moved_bytes(const Graph::Node& node) const {
    if (node.is_view) return 0;
    double bytes = 0;
    for (const int value : node.results) bytes += value < 0 ? 0 : bytes_of(value);
    // A lookup reads only the rows that it returns.
    if (operator_of(node) == "embedding") return 2 * bytes;
    for (const int value : node.operands) bytes += bytes_of(value);
    return bytes;
  }

  StageCost cost_of(const Graph::Node& node, double share) {
    const DeviceSpeed& device = workload_.device;
    const double arithmetic = share * count_flops(graph_, node) / device.flops_per_second;
    const double forward = device.seconds_per_operator +
                           std::max(arithmetic, moved_bytes(node) / device.bytes_per_second);
    StageCost cost{forward, 0, 0, 0, 0, 0};
    if (std::ranges::none_of(node.results,
                             [&](int value) { return value >= 0 && states_[value].has_gradient; }))
      return cost;

    // The executor puts off the gradient of the last operand of these, if it is a weight.
    const bool is_linear = (operator_of(node) == "mm" || operator_of(node) == "addmm") &&
                           states_[node.operands.back()].is_weight;
    const bool trains = is_linear && states_[node.operands.back()].has_gradient;
    cost.input_gradient = forward * (is_linear || node.is_view ? 1 : 2);
    cost.weight_gradient = trains ? forward : 0;
    for (size_t index = 0; index < node.operands.size(); ++index) {
      const int value = node.operands[index];
      // A gradient is written, read, and added to that of the earlier micro-batches.
      if (graph_.values[value].is_trained)
        (node.is_view || trains ? cost.weight_gradient : cost.input_gradient) +=
            3 * bytes_of(value) / device.bytes_per_second;
      const int base = states_[value].base;
      if (states_[value].is_weight || !keeps(node, index) || (is_linear && !trains)) continue;
      if (std::exchange(states_[base].is_saved, true)) continue;
      cost.activations += bytes_of(base);
      if (trains) cost.weight_activations += bytes_of(base);
    }
    if (trains) cost.weight_activations += bytes_of(node.results[0]);
    return cost;
  }

  const Graph& graph_;
  const Workload& workload_;
  std::vector<State> states_;
};

}  // namespace

GraphEstimate estimate_graph(const Graph& graph, const Workload& workload) {
  return Estimator(graph, workload).run();
}

}  // namespace shardwright
