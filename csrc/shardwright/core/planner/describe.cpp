#include "shardwright/core/planner/describe.h"

#include <algorithm>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

std::string layouts_in_words(const std::vector<LayoutRef>& layouts, const Mesh& mesh) {
  std::string text;
  for (const LayoutRef& layout : layouts) {
    if (layout) text += (text.empty() ? "" : " and ") + to_string(*layout, mesh);
  }
  return text;
}

class CrossingFinder {
 public:
  CrossingFinder(const Graph& graph, const ModuleCalls& calls,
                 const std::vector<std::set<std::string>>& stages,
                 const std::set<std::string>& storing)
      : graph_(graph), calls_(calls), storing_(storing), leaked_(leaked_values(graph, calls)) {
    std::map<std::string, size_t> stage_of;
    for (size_t stage = 0; stage < stages.size(); ++stage) {
      for (const std::string& path : stages[stage]) stage_of[path] = stage;
      paths_.insert(stages[stage].begin(), stages[stage].end());
    }
    for (const int call : calls_of_stage_modules(calls, paths_)) {
      const size_t stage = stage_of[calls[call].path];
      if (stage < first_calls_.size()) {
        fail(calls[call].path, " belongs to stage ", stage, ", but is called out of turn in stage ",
             first_calls_.size());
      }
      first_calls_.resize(stage, call);
    }
    first_calls_.resize(stages.size() - 1, static_cast<int>(calls.size()));
  }

  Crossings find() && {
    found_.sent.resize(first_calls_.size());
    const std::set<std::string> opened = open_leaking_modules();
    found_.parameters_read = follow(paths_, opened);
    if (opened.empty()) return std::move(found_);
    std::set<std::string> parts = paths_;
    std::erase_if(parts, [&](const std::string& path) { return opened.contains(path); });
    for (const auto& [inner, outer] : found_.inner_calls) parts.insert(calls_[inner].path);
    follow(parts, {});
    return std::move(found_);
  }

 private:
  // Returns the stage modules that later stages run again, and notes the calls in them.
  std::set<std::string> open_leaking_modules() {
    std::set<std::string> leaking;
    for (size_t call = 1; call < calls_.size(); ++call) {
      const int parent = calls_[call].parent;
      if (calls_[call].has_state && !leaked_[parent].empty()) leaking.insert(calls_[parent].path);
    }
    std::set<std::string> opened;
    // By call that is opened, that of its stage module.
    std::map<int, int> outer_of;
    for (const int call : calls_of_stage_modules(calls_, paths_)) {
      if (call >= first_calls_.back() || !leaking.contains(calls_[call].path)) continue;
      opened.insert(calls_[call].path);
      outer_of[call] = call;
    }
    for (int call = 1; call < std::ssize(calls_); ++call) {
      const auto outer = outer_of.find(calls_[call].parent);
      if (outer == outer_of.end() || !calls_[call].has_state) continue;
      (leaking.contains(calls_[call].path) ? outer_of : found_.inner_calls)[call] = outer->second;
    }
    return opened;
  }

  // Adds what crosses between these modules, and returns the parameters that each stage reads. What
  // the `opened` ones do not return is left to the modules in them.
  std::vector<std::set<int>> follow(std::set<std::string> paths,
                                    const std::set<std::string>& opened) {
    ModuleCalls calls = calls_;
    for (size_t call = 1; call < calls.size(); ++call) {
      if (opened.contains(calls[call].path) || storing_.contains(calls[call].path))
        std::ranges::copy(leaked_[call], std::back_inserter(calls[call].outputs));
    }
    // The last stages may have no call of their own, so an empty one marks the model's end.
    ModuleCall& end = calls.emplace_back();
    end.parent = 0;
    end.nodes = {std::ssize(graph_.nodes), std::ssize(graph_.nodes)};
    paths.insert(end.path);

    const Flow flow(graph_, calls, paths);
    const std::vector<int>& modules = flow.module_calls();
    std::vector<std::set<int>> parameters;
    int first = 0;
    for (size_t stage = 0; stage < first_calls_.size(); ++stage) {
      const auto cut = static_cast<int>(std::ranges::lower_bound(modules, first_calls_[stage]) -
                                        modules.begin());
      const std::optional<std::vector<Port>> ports = flow.crossing(cut);
      if (!ports) {
        fail("a module hands a tensor over the cut after stage ", stage,
             " other than by returning it");
      }
      for (const auto& [module, is_output, index] : *ports) {
        if (!is_output || index < std::ssize(calls_[modules[module]].outputs))
          found_.sent[stage].push_back({modules[module], is_output, index});
      }
      parameters.push_back(flow.parameters_read(first, cut));
      first = cut;
    }
    parameters.push_back(flow.parameters_read(first, flow.module_count()));
    return parameters;
  }

  const Graph& graph_;
  const ModuleCalls& calls_;
  const std::set<std::string>& storing_;
  std::vector<std::vector<int>> leaked_;
  std::set<std::string> paths_;
  // By cut, the first call of a stage module after it.
  std::vector<int> first_calls_;
  Crossings found_;
};

}  // namespace

Crossings crossings_of(const Graph& graph, const ModuleCalls& calls,
                       const std::vector<std::set<std::string>>& stages,
                       const std::set<std::string>& storing) {
  if (stages.size() < 2) fail("a pipeline has at least two stages");
  return CrossingFinder(graph, calls, stages, storing).find();
}

std::vector<ModelStage> stages_of(const Estimate& estimate) {
  const Flow& flow = estimate.modules->flow;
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
  }
  return stages;
}

std::vector<int> innermost_calls(const ModuleCalls& calls, size_t node_count) {
  std::vector<int> call_of(node_count);
  for (int call = 0; call < std::ssize(calls); ++call)
    std::fill_n(call_of.begin() + calls[call].nodes.begin, calls[call].nodes.size(), call);
  return call_of;
}

std::vector<std::string> operators_of(const Usage& usage, const TensorSplit& split) {
  const std::vector<int> call_of = innermost_calls(usage.calls, usage.nodes.size());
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
