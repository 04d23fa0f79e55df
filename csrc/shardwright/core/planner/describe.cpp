#include "shardwright/core/planner/describe.h"

#include <algorithm>

namespace shardwright {
namespace {

std::string layouts_in_words(const std::vector<LayoutRef>& layouts, const Mesh& mesh) {
  std::string text;
  for (const LayoutRef& layout : layouts) {
    if (layout) text += (text.empty() ? "" : " and ") + to_string(*layout, mesh);
  }
  return text;
}

}  // namespace

std::vector<ModelStage> stages_of(const Estimate& estimate) {
  const Flow& flow = estimate.modules->flow;
  const bool is_cut = estimate.staging.stages.size() > 1;
  std::vector<ModelStage> stages;
  for (const StageChoice& choice : estimate.staging.stages) {
    const int first = static_cast<int>(choice.segments.begin);
    const int last = std::min(static_cast<int>(choice.segments.end), flow.module_count());
    ModelStage& stage = stages.emplace_back(
        ModelStage{.cost = choice.cost, .fixed_bytes = choice.state_bytes + choice.scratch_bytes});
    for (int index = first; index < last; ++index) {
      stage.modules.push_back(flow.stage_module(index).path);
      if (estimate.is_recomputed[index]) stage.recomputed.push_back(flow.stage_module(index).path);
    }
    if (is_cut) stage.parameters_read = flow.parameters_read(first, last);
    if (last < flow.module_count())
      stage.sent = estimate.modules->ports[last].value_or(std::vector<Port>{});
  }
  return stages;
}

std::vector<std::string> operators_of(const Usage& usage, const TensorSplit& split) {
  std::vector<int> call_of(usage.nodes.size());
  for (int call = 0; call < std::ssize(usage.calls); ++call)
    std::fill_n(call_of.begin() + usage.calls[call].nodes.begin, usage.calls[call].nodes.size(),
                call);
  std::vector<std::string> lines;
  std::set<const Strategy*> seen;
  for (size_t index = 0; index < usage.nodes.size(); ++index) {
    const Strategy& strategy = *split.trace.nodes[index].strategy;
    const bool is_view = usage.nodes[index].derivative.family == Derivative::Family::kView;
    if (is_view || !seen.insert(&strategy).second || working_parts(strategy).empty()) continue;
    const std::string& path = usage.calls[call_of[index]].path;
    lines.push_back((path.empty() ? "" : path + ": ") +
                    std::string(usage.graph.nodes[index].operator_name()) + " of " +
                    layouts_in_words(strategy.operands, split.plan.mesh) + " gives " +
                    layouts_in_words(strategy.results, split.plan.mesh));
  }
  return lines;
}

}  // namespace shardwright
