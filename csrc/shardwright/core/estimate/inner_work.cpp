#include "shardwright/core/estimate/inner_work.h"

#include <algorithm>

#include "shardwright/core/estimate/trace.h"

namespace shardwright {

InnerWork work_within(const Graph& graph, const std::vector<int>& results) {
  const Usage usage =
      find_usage(graph, {{.nodes = {0, std::ssize(graph.nodes)}, .outputs = results}});
  const Trace trace = trace_step(Shards(usage), unsplit_plan(graph, 1), one_host());
  const double rows = usage.row_count;
  InnerWork work;
  double peak = 0;
  for (const NodeTrace& node : trace.nodes) {
    for (const Kernel& kernel : node.kernels) {
      InnerWork::Pass& pass = kernel.pass == Work::kForward ? work.forward : work.backward;
      pass.operator_count += kernel.operator_count;
      pass.launch_count += kernel.launch_count;
      pass.bytes += kernel.bytes.at(rows);
      pass.flops += kernel.flops.at(rows);
      if (kernel.kind == Kernel::Kind::kProduct) work.element_size = kernel.element_size;
    }
    work.kept_bytes += node.kept.at(rows);
    peak = std::max(peak, work.kept_bytes + std::max(node.forward_scratch.at(rows),
                                                     node.backward_scratch.at(rows)));
  }
  work.scratch_bytes = peak - work.kept_bytes;
  return work;
}

InnerWork extrapolated(const InnerWork& first, const InnerWork& second, double steps) {
  const auto along = [&](double from, double to) {
    return from + std::max(to - from, 0.0) * steps;
  };
  const auto pass_along = [&](const InnerWork::Pass& from, const InnerWork::Pass& to) {
    return InnerWork::Pass{along(from.operator_count, to.operator_count),
                           along(from.launch_count, to.launch_count), along(from.bytes, to.bytes),
                           along(from.flops, to.flops)};
  };
  return {pass_along(first.forward, second.forward), pass_along(first.backward, second.backward),
          second.element_size, along(first.kept_bytes, second.kept_bytes),
          along(first.scratch_bytes, second.scratch_bytes)};
}

}  // namespace shardwright
