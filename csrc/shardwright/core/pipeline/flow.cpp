#include "shardwright/core/pipeline/flow.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace shardwright {
namespace {

std::vector<int> written_values(const Graph::Node& node) {
  std::vector<int> values;
  for (size_t index = 0; index < node.operands.size(); ++index) {
    if (node.call.operands[index].written) values.push_back(node.operands[index]);
  }
  return values;
}

}  // namespace

Flow::Flow(const Graph& graph, const ModuleCalls& calls, const std::set<std::string>& module_paths)
    : graph_(graph),
      calls_(calls),
      modules_(calls_of_stage_modules(calls, module_paths)),
      module_of_(graph.nodes.size(), -1),
      must_run_(graph.nodes.size()),
      maker_(graph.values.size(), -1),
      is_staged_(graph.values.size()),
      overwriter_(graph.values.size(), -1),
      values_at_cut_(modules_.size()),
      divides_module_(modules_.size()),
      first_shared_operator_(std::ssize(graph.nodes)) {
  for (int index = 0; index < module_count(); ++index) {
    const Range nodes = stage_module(index).nodes;
    std::fill(module_of_.begin() + nodes.begin, module_of_.begin() + nodes.end, index);
  }
  for (size_t value = 0; value < graph.values.size(); ++value)
    is_staged_[value] = graph.values[value].is_parameter;
  std::vector<int> base(graph.values.size());
  std::iota(base.begin(), base.end(), 0);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Graph::Node& node = graph.nodes[index];
    const int own = module_of_[index];
    const bool is_staged = own >= 0 || std::ranges::any_of(node.operands, [&](int value) {
                             return is_staged_[value];
                           });
    for (const int value : node.results) {
      if (value < 0) continue;
      maker_[value] = index;
      is_staged_[value] = is_staged;
      if (node.is_view) base[value] = base[node.operands[0]];
    }
    for (const int value : written_values(node)) {
      if (own >= 0 && maker_[base[value]] < stage_module(own).nodes.begin)
        overwriter_[base[value]] = own;
    }
  }
  mark_inter_module_operators_that_need_data();
  find_values_at_cuts();
}

void Flow::find_values_at_cuts() {
  // By value: the first cut after its making, and the last before a use. A parameter counts as made
  // by the first module that returns it.
  std::vector<int> first_cut(graph_.values.size(), module_count());
  std::vector<int> last_cut(graph_.values.size(), -1);
  const auto note = [](std::vector<int>& cuts, const std::vector<int>& values, int cut,
                       bool keeps_first) {
    for (const int value : values) {
      if (value >= 0) cuts[value] = keeps_first ? std::min(cuts[value], cut) : cut;
    }
  };
  std::map<std::string, int> last_call;
  for (int index = 0; index < module_count(); ++index) {
    const Range nodes = nodes_between(index, index + 1);
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      note(last_cut, graph_.nodes[node].operands, index, false);
      note(first_cut, graph_.nodes[node].results, index + 1, true);
    }
    note(last_cut, stage_module(index).inputs, index, false);
    note(first_cut, stage_module(index).outputs, index + 1, true);
    int& last = last_call.try_emplace(stage_module(index).path, index).first->second;
    while (last < index) divides_module_[++last] = true;
  }
  note(last_cut, calls_[0].outputs, module_count() - 1, false);
  for (int value = 0; value < std::ssize(graph_.values); ++value) {
    for (int cut = first_cut[value]; cut <= last_cut[value]; ++cut)
      values_at_cut_[cut].push_back(value);
  }
}

// A branch on a value must go the same way in every stage. So must a write that the graph cannot
// follow: one to a plain tensor, or to memory that a view shares.
void Flow::mark_inter_module_operators_that_need_data() {
  std::vector<bool> is_shared(graph_.values.size());
  for (size_t index = 0; index < graph_.nodes.size(); ++index) {
    const Graph::Node& node = graph_.nodes[index];
    if (module_of_[index] >= 0) continue;
    const bool writes_unseen = std::ranges::any_of(
        written_values(node), [&](int value) { return is_shared[value] || maker_[value] < 0; });
    must_run_[index] = node.needs_data || writes_unseen;
    if (must_run_[index] &&
        std::ranges::any_of(node.operands, [&](int value) { return is_staged_[value]; }))
      first_shared_operator_ = std::min(first_shared_operator_, static_cast<int64_t>(index));
    if (!node.is_view && !writes_unseen) continue;
    is_shared[node.operands[0]] = true;
    for (const int value : node.results) {
      if (value >= 0) is_shared[value] = true;
    }
  }
}

int Flow::module_at(const std::string& path) const {
  return static_cast<int>(std::ranges::lower_bound(modules_, first_call_under(calls_, path)) -
                          modules_.begin());
}

Range Flow::nodes_between(int first, int last) const {
  return {first == 0 ? 0 : stage_module(first).nodes.begin,
          last == module_count() ? std::ssize(graph_.nodes) : stage_module(last).nodes.begin};
}

int Flow::value_at(const Port& port) const {
  return (port.is_output ? stage_module(port.stage_module).outputs
                         : stage_module(port.stage_module).inputs)[port.index];
}

void Flow::need_operands_of(int first, int last, Needs& needs) const {
  const Range nodes = nodes_between(first, last);
  for (int64_t node = nodes.begin; node < nodes.end; ++node) {
    for (const int value : graph_.nodes[node].operands) {
      if (maker_[value] < nodes.begin) needs.values.insert(value);
    }
  }
  // Even those that it does not read, so that a module can refuse a shape-only tensor.
  for (int index = first; index < last; ++index) {
    for (const int value : stage_module(index).inputs) {
      if (value >= 0 && maker_[value] < nodes.begin) needs.values.insert(value);
    }
  }
  if (last < module_count()) return;
  for (const int value : calls_[0].outputs) {
    if (value >= 0 && maker_[value] < nodes.begin) needs.values.insert(value);
  }
}

// A module's result is caught where it is made. Only what an inter-module operator made is caught
// as an argument.
void Flow::take_ports(int module_index, bool of_outputs, Needs& needs) const {
  const std::vector<int>& values =
      of_outputs ? stage_module(module_index).outputs : stage_module(module_index).inputs;
  for (int index = 0; index < std::ssize(values); ++index) {
    const int value = values[index];
    if (value < 0) continue;
    const bool is_argument = std::ranges::count(stage_module(module_index).inputs, value) > 0;
    const bool is_inter_module = maker_[value] >= 0 && module_of_[maker_[value]] < 0;
    const bool belongs_here = of_outputs ? !is_argument : is_inter_module && is_staged_[value];
    if (belongs_here && needs.values.erase(value) > 0)
      needs.ports.push_back({module_index, of_outputs, index});
  }
}

bool Flow::may_lead_to_ports(int module_index, const Needs& needs) const {
  return first_shared_operator_ < stage_module(module_index).nodes.begin ||
         std::ranges::any_of(needs.values, [&](int value) { return is_staged_[value]; });
}

void Flow::trace_back(int cut, Needs& needs) const {
  for (int own = cut; own >= 0 && (needs.wants_parameters || may_lead_to_ports(own, needs));
       --own) {
    if (own < cut) {
      take_ports(own, true, needs);
      for (const int value : needs.values) {
        const bool is_made_here = maker_[value] >= stage_module(own).nodes.begin;
        if (is_made_here || (overwriter_[value] == own && is_staged_[value]))
          needs.is_possible = false;
      }
    }
    if (cut > 0) take_ports(own, false, needs);
    const int64_t first_operator = own == 0 ? 0 : stage_module(own - 1).nodes.end;
    for (int64_t index = stage_module(own).nodes.begin; index-- > first_operator;) {
      const Graph::Node& node = graph_.nodes[index];
      bool is_needed = must_run_[index];
      for (const int value : node.results) is_needed = needs.values.erase(value) > 0 || is_needed;
      if (is_needed) needs.values.insert(node.operands.begin(), node.operands.end());
    }
  }
}

std::optional<std::vector<Port>> Flow::crossing(int cut) const {
  // A module has one home, however often it is called.
  if (divides_module_[cut]) return std::nullopt;
  Needs needs{.values = {values_at_cut_[cut].begin(), values_at_cut_[cut].end()},
              .wants_parameters = false};
  trace_back(cut, needs);
  if (!needs.is_possible) return std::nullopt;
  return needs.ports;
}

std::set<int> Flow::parameters_read(int first, int last) const {
  Needs needs;
  const Range nodes = nodes_between(first, last);
  need_operands_of(first, last, needs);
  if (last < module_count()) {
    for (const Port& port : crossing(last).value_or(std::vector<Port>{})) {
      if (port.stage_module >= first && maker_[value_at(port)] < nodes.begin)
        needs.values.insert(value_at(port));
    }
  }
  trace_back(first, needs);
  std::erase_if(needs.values, [&](int value) { return !graph_.values[value].is_parameter; });
  return needs.values;
}

}  // namespace shardwright
