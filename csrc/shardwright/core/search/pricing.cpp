#include "shardwright/core/search/pricing.h"

namespace shardwright {

double Pricing::seconds_of(const std::vector<Kernel>& kernels) const {
  double seconds = 0;
  for (const Kernel& kernel : kernels) {
    seconds += device_seconds(kernel, rows, cluster.device);
    // An accelerator's host runs ahead.
    if (!cluster.device.is_accelerator())
      seconds += kernel.operator_count * cluster.software.seconds_per_operator;
  }
  return seconds;
}

double Pricing::seconds_of(const std::vector<Collective>& collectives) const {
  double seconds = 0;
  for (const Collective& collective : collectives)
    seconds += cluster.software.seconds_per_collective +
               collective_seconds(collective, rows, axis, cluster.network);
  return seconds;
}

Price Pricing::parameter_price(const Graph::Value& parameter, const Layout& layout,
                               const Parts& pending) const {
  const auto bytes =
      static_cast<double>(layout.largest_local_count() * parameter.type.element_size);
  if (!parameter.is_trained) return {0, bytes};
  double seconds_per_byte = seconds_per_weight_byte;
  if (!pending.empty()) {
    const Reach reach = axis.among(pending).reach(cluster.network);
    seconds_per_byte +=
        cost_per_byte(StepKind::kAllReduce, reach, cluster.network).transfer_seconds;
  }
  return {bytes * seconds_per_byte / micro_batch_count, bytes * state_per_byte};
}

Price Pricing::price_of(const Usage& usage, const TensorPlan& plan, const Trace& trace) const {
  Price total;
  for (const NodeTrace& node : trace.nodes) {
    total = total + Price{seconds_of(node.kernels) + seconds_of(node.collectives),
                          node.kept.at(rows) * kept_per_byte};
  }
  for (size_t value = 0; value < plan.parameters.size(); ++value) {
    total = total + parameter_price(usage.graph.values[value], *plan.parameters[value],
                                    trace.pending_gradients[value]);
  }
  return total;
}

}  // namespace shardwright
