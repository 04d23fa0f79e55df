#include "shardwright/core/pipeline/stage_modules.h"

#include <algorithm>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

class StageModuleChooser {
 public:
  StageModuleChooser(const Graph& graph, const ModuleCalls& calls,
                     const std::vector<double>& node_seconds)
      : graph_(graph), calls_(calls), can_open_(calls.size()), seconds_before_{0} {
    for (const double seconds : node_seconds)
      seconds_before_.push_back(seconds_before_.back() + seconds);
    opened_.insert(calls[0].path);
    for (int call = 1; call < std::ssize(calls); ++call) {
      if (!calls[call].has_state) continue;
      can_open_[calls[call].parent] = true;
      if (calls[call].is_block) open_callers_of(call);
    }
  }

  void open_leaking_calls() {
    const std::vector<std::vector<int>> leaked = leaked_values(graph_, calls_);
    for (int call = 1; call < std::ssize(calls_); ++call) {
      if (can_open_[call] && !leaked[call].empty()) opened_.insert(calls_[call].path);
    }
  }

  void open_callers_of(int call) {
    while ((call = calls_[call].parent) >= 0) opened_.insert(calls_[call].path);
  }

  std::set<std::string> choose(int stage_count, bool balances) {
    while (true) {
      std::set<std::string> paths;
      int heaviest = -1;
      int heaviest_besides_blocks = -1;
      for (const int call : outermost_closed_calls()) {
        paths.insert(calls_[call].path);
        if (!can_open_[call]) continue;
        if (seconds_of(call) > seconds_of(heaviest)) heaviest = call;
        if (!calls_[call].is_block && seconds_of(call) > seconds_of(heaviest_besides_blocks))
          heaviest_besides_blocks = call;
      }
      if (std::ssize(paths) < stage_count && heaviest >= 0) {
        opened_.insert(calls_[heaviest].path);
      } else if (balances &&
                 seconds_of(heaviest_besides_blocks) > seconds_before_.back() / stage_count) {
        opened_.insert(calls_[heaviest_besides_blocks].path);
      } else {
        return paths;
      }
    }
  }

 private:
  double seconds_of(int call) const {
    if (call < 0) return -1;
    return seconds_before_[calls_[call].nodes.end] - seconds_before_[calls_[call].nodes.begin];
  }

  std::vector<int> outermost_closed_calls() const {
    std::set<std::string> closed;
    for (const ModuleCall& call : calls_) {
      if (call.has_state && !opened_.contains(call.path)) closed.insert(call.path);
    }
    return calls_of_stage_modules(calls_, closed);
  }

  const Graph& graph_;
  const ModuleCalls& calls_;
  std::vector<bool> can_open_;
  std::vector<double> seconds_before_;
  std::set<std::string> opened_;
};

}  // namespace

int first_call_under(const ModuleCalls& calls, const std::string& path) {
  for (int call = 1; call < std::ssize(calls); ++call) {
    if (calls[call].path == path || calls[call].path.starts_with(path + ".")) return call;
  }
  fail("cannot cut before '", path, "': the model calls no module of that name");
}

std::vector<std::vector<int>> leaked_values(const Graph& graph, const ModuleCalls& calls) {
  std::vector<int64_t> last_use(graph.values.size(), -1);
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    for (const int value : graph.nodes[node].operands) last_use[value] = node;
  }
  for (const int value : calls[0].outputs) {
    if (value >= 0) last_use[value] = std::ssize(graph.nodes);
  }
  std::vector<std::vector<int>> leaked(calls.size());
  for (size_t index = 1; index < calls.size(); ++index) {
    const ModuleCall& call = calls[index];
    for (int64_t node = call.nodes.begin; node < call.nodes.end; ++node) {
      for (const int value : graph.nodes[node].results) {
        if (value >= 0 && last_use[value] >= call.nodes.end &&
            std::ranges::count(call.outputs, value) == 0)
          leaked[index].push_back(value);
      }
    }
  }
  return leaked;
}

std::set<std::string> choose_stage_modules(const Graph& graph, const ModuleCalls& calls,
                                           const std::vector<double>& node_seconds, int stage_count,
                                           const std::vector<std::string>& cuts) {
  StageModuleChooser chooser(graph, calls, node_seconds);
  if (stage_count > 1) chooser.open_leaking_calls();
  for (const std::string& path : cuts) chooser.open_callers_of(first_call_under(calls, path));
  return chooser.choose(stage_count, cuts.empty());
}

std::set<std::string> parts_of_blocks(const ModuleCalls& calls, std::set<std::string> modules) {
  const std::set<std::string> whole = modules;
  for (size_t call = 1; call < calls.size(); ++call) {
    const ModuleCall& parent = calls[calls[call].parent];
    if (!calls[call].has_state || !parent.is_block || !whole.contains(parent.path)) continue;
    modules.erase(parent.path);
    modules.insert(calls[call].path);
  }
  return modules;
}

std::vector<int> calls_of_stage_modules(const ModuleCalls& calls,
                                        const std::set<std::string>& paths) {
  std::vector<int> modules;
  std::vector<bool> is_in_module(calls.size());
  for (int call = 1; call < std::ssize(calls); ++call) {
    const bool is_inner = is_in_module[calls[call].parent];
    is_in_module[call] = is_inner || paths.contains(calls[call].path);
    if (is_in_module[call] && !is_inner) modules.push_back(call);
  }
  return modules;
}

}  // namespace shardwright
