#pragma once

#include "shardwright/core/pipeline/stage_modules.h"

namespace shardwright {

// An argument or a result of a stage module, where a stage can catch a tensor and a later stage can
// put it back.
struct Port {
  int stage_module = 0;
  bool is_output = false;
  // Into the call's inputs or outputs.
  int index = 0;

  bool operator==(const Port&) const = default;
};

// Follows values between a model's stage modules. Those count in the order of their calls, and cut
// `c` lies before module `c`. It borrows the graph and the calls.
class Flow {
 public:
  Flow(const Graph& graph, const ModuleCalls& calls, const std::set<std::string>& module_paths);

  int module_count() const { return static_cast<int>(modules_.size()); }
  const ModuleCall& stage_module(int index) const { return calls_[modules_[index]]; }
  // As indices into the calls.
  const std::vector<int>& module_calls() const { return modules_; }
  // The first module that begins with the given module, or after it.
  int module_at(const std::string& path) const;
  // The nodes from one cut to another, with the inter-module operators.
  Range nodes_between(int first, int last) const;
  int value_at(const Port& port) const;

  // What must cross a cut for the rest of the model to run. Nothing, if it cannot be cut there.
  std::optional<std::vector<Port>> crossing(int cut) const;

  // The parameters whose values the stage between two cuts needs, in its modules or between them.
  std::set<int> parameters_read(int first, int last) const;

 private:
  struct Needs {
    std::set<int> values;
    std::vector<Port> ports;
    bool is_possible = true;
    // Otherwise only ports are wanted, and the walk back may end once none can follow.
    bool wants_parameters = true;
  };

  void mark_inter_module_operators_that_need_data();
  void find_values_at_cuts();
  bool may_lead_to_ports(int module_index, const Needs& needs) const;
  void need_operands_of(int first, int last, Needs& needs) const;
  // Replaces the values made before `cut` by the ports and the parameters that they come from.
  void trace_back(int cut, Needs& needs) const;
  void take_ports(int module_index, bool of_outputs, Needs& needs) const;

  const Graph& graph_;
  const ModuleCalls& calls_;
  std::vector<int> modules_;
  // By node: its module or -1, and whether every later stage must run it on real data.
  std::vector<int> module_of_;
  std::vector<bool> must_run_;
  // By value: the node that made it or -1, whether some stages lack it, and the last module that
  // overwrote it through a view or -1.
  std::vector<int> maker_;
  std::vector<bool> is_staged_;
  std::vector<int> overwriter_;
  // By cut: what is made before it and read after it, and whether one module is on both sides.
  std::vector<std::vector<int>> values_at_cut_;
  std::vector<bool> divides_module_;
  // The first inter-module operator that every later stage must run on values that some stages
  // lack.
  int64_t first_shared_operator_;
};

}  // namespace shardwright
