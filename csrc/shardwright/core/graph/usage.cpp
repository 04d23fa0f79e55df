#include "shardwright/core/graph/usage.h"

#include <algorithm>
#include <utility>

namespace shardwright {
namespace {

bool holds_reals(const Graph& graph, int value) {
  return graph.values[value].type.kind >= NumberKind::kFloating;
}

void note_results(Usage& usage, int index) {
  const Graph::Node& node = usage.graph.nodes[index];
  Usage::Node& own = usage.nodes[index];
  own.derivative = derivative_of(node);
  Usage::Value joined{.maker = index, .is_weight = true};
  int shared = own.derivative.family == Derivative::Family::kView ? node.operands[0] : -1;
  for (size_t operand = 0; operand < node.operands.size(); ++operand) {
    const Usage::Value& value = usage.values[node.operands[operand]];
    const bool is_read = !node.signature || node.signature->operands[operand].is_read;
    joined.has_samples = joined.has_samples || value.has_samples;
    joined.is_weight = joined.is_weight && value.is_weight && is_read;
    joined.has_gradient = joined.has_gradient || (value.has_gradient && is_read);
    usage.values[value.storage].last_use = index;
    if (!node.call.operands[operand].written) continue;
    usage.values[value.storage].last_write = index;
    if (node.results.size() == 1) shared = node.operands[operand];
  }
  joined.has_gradient = joined.has_gradient && node.operator_name() != "detach";
  for (const int result : node.results) {
    if (result < 0) continue;
    Usage::Value& value = usage.values[result] = joined;
    value.storage = shared >= 0 ? usage.values[shared].storage : result;
    value.has_gradient = joined.has_gradient && holds_reals(usage.graph, result);
    value.last_use = index;
    own.has_gradient = own.has_gradient || value.has_gradient;
  }
  const std::string_view name = node.operator_name();
  own.may_defer = (name == "mm" || name == "addmm") &&
                  usage.values[node.operands.back()].is_weight &&
                  usage.values[node.operands.back()].has_gradient;
}

std::vector<int> values_kept_by(const Usage& usage, int index) {
  using enum Derivative::Keeps;
  const Graph::Node& node = usage.graph.nodes[index];
  const Derivative::Keeps keeps = usage.nodes[index].derivative.keeps;
  std::vector<int> kept;
  const size_t count = node.operands.size();
  for (size_t operand = 0; operand < count; ++operand) {
    const int value = node.operands[operand];
    // The factors are the last two operands.
    const bool is_factor = keeps == kFactors && count >= 2 && operand + 2 >= count &&
                           usage.values[node.operands[2 * count - 3 - operand]].has_gradient;
    if (keeps == kOperands || keeps == kAll || is_factor || !holds_reals(usage.graph, value))
      kept.push_back(value);
  }
  // Further results are statistics, masks and indices, but for the pieces of a view.
  if (usage.nodes[index].derivative.family == Derivative::Family::kView) return kept;
  const size_t first = keeps == kResult || keeps == kAll ? 0 : 1;
  for (size_t result = first; result < node.results.size(); ++result) {
    if (node.results[result] >= 0) kept.push_back(node.results[result]);
  }
  return kept;
}

// The element-wise operators between two others become one kernel.
void fuse_runs(Usage& usage) {
  std::vector<int> made;
  const auto end_run = [&](int end) {
    for (const int value : std::exchange(made, {}))
      usage.values[value].is_virtual = usage.values[value].last_use < end;
  };
  bool is_in_run = false;
  for (int index = 0; index < std::ssize(usage.nodes); ++index) {
    const Derivative::Family family = usage.nodes[index].derivative.family;
    const Graph::Node& node = usage.graph.nodes[index];
    usage.nodes[index].is_fused = family == Derivative::Family::kView;
    if (family == Derivative::Family::kView) continue;
    if (family != Derivative::Family::kStream) {
      end_run(index);
      is_in_run = false;
      continue;
    }
    usage.nodes[index].is_fused = std::exchange(is_in_run, true);
    // Too costly to compute again.
    if (node.operator_name().ends_with("softmax")) continue;
    for (const int value : node.results) {
      if (value >= 0 && usage.values[value].storage == value) made.push_back(value);
    }
  }
}

// A fused backward pass computes virtual values again from what went into them.
void keep_value(Usage& usage, int value, int index) {
  Usage::Value& storage = usage.values[usage.values[value].storage];
  if (storage.keeper >= 0) return;
  if (storage.maker >= 0 && usage.nodes[storage.maker].derivative.is_repeated) return;
  storage.keeper = index;
  if (!storage.is_virtual) return;
  const Graph::Node& maker = usage.graph.nodes[storage.maker];
  for (size_t operand = 0; operand < maker.operands.size(); ++operand) {
    if (!maker.signature || maker.signature->operands[operand].is_read)
      keep_value(usage, maker.operands[operand], index);
  }
}

// Follows a loss's scores back through views, casts, scales and caps.
int head_of(const Usage& usage, int loss) {
  int maker = usage.values[usage.graph.nodes[loss].operands[0]].maker;
  while (maker >= 0) {
    const Graph::Node& node = usage.graph.nodes[maker];
    const std::string_view name = node.operator_name();
    if (name == "mm" || name == "addmm")
      return usage.values[node.operands.back()].is_weight ? maker : -1;
    const bool is_deferred = usage.nodes[maker].derivative.family == Derivative::Family::kView ||
                             name == "_to_copy" || name == "clone" || name == "tanh" ||
                             ((name == "mul" || name == "div") &&
                              (node.operands.size() == 1 || node.call.shape(1).empty()));
    maker = is_deferred ? usage.values[node.operands[0]].maker : -1;
  }
  return -1;
}

}  // namespace

Usage find_usage(Graph graph, ModuleCalls calls, const Software& software) {
  Usage usage{std::move(graph), std::move(calls)};
  usage.software = software;
  usage.folding = fold_blocks(usage.graph, usage.calls);
  usage.row_count = static_cast<double>(usage.graph.row_count());
  for (const Graph::Value& value : usage.graph.values) {
    // The graph does not follow plain tensors, such as masks.
    const bool looks_like_batch = !value.is_parameter && value.type.shape.size() > 1 &&
                                  value.type.shape[0] == static_cast<int64_t>(usage.row_count);
    usage.values.push_back({static_cast<int>(usage.values.size()), -1,
                            value.is_batch || looks_like_batch, value.is_parameter,
                            value.is_trained});
  }
  const int node_count = static_cast<int>(usage.graph.nodes.size());
  usage.nodes.resize(node_count);
  for (int index = 0; index < node_count; ++index) note_results(usage, index);
  for (const int value : usage.graph.expert_parameters()) {
    usage.values[value].is_expert = true;
    const int64_t count = usage.graph.values[value].type.shape[0];
    usage.expert_count = usage.expert_count == 0 ? count : std::min(usage.expert_count, count);
  }
  for (const int value : usage.calls.at(0).outputs) {
    if (value >= 0) usage.values[usage.values[value].storage].last_use = node_count - 1;
  }
  if (software.fuses_operators) fuse_runs(usage);
  for (int index = 0; index < node_count; ++index) {
    if (!usage.nodes[index].has_gradient) continue;
    if (usage.nodes[index].derivative.family == Derivative::Family::kLoss)
      usage.nodes[index].head = head_of(usage, index);
    usage.nodes[index].kept = values_kept_by(usage, index);
    for (const int value : usage.nodes[index].kept) keep_value(usage, value, index);
  }
  return usage;
}

}  // namespace shardwright
