#include "shardwright/core/graph/graph.h"

#include <algorithm>
#include <set>

namespace shardwright {

std::string_view Graph::Node::operator_name() const {
  std::string_view rest = name;
  if (const size_t colons = rest.find("::"); colons != std::string::npos)
    rest.remove_prefix(colons + 2);
  rest = rest.substr(0, rest.find('.'));
  if (rest.ends_with('_') && !rest.ends_with("__")) rest.remove_suffix(1);
  return rest;
}

int Graph::parameter_count() const {
  return static_cast<int>(std::ranges::find_if_not(values, &Value::is_parameter) - values.begin());
}

std::vector<int> Graph::expert_parameters() const {
  // The tokens and their routing come before the weights, and pairs of adapters after them.
  constexpr size_t kFirstWeight = 3;
  std::set<int> found;
  std::set<int> others;
  for (const Node& node : nodes) {
    const bool is_layer = node.operator_name() == "experts";
    const size_t end =
        is_layer ? node.operands.size() - 2 * node.call.integers("adapted").value_or(Shape{}).size()
                 : 0;
    for (size_t index = 0; index < node.operands.size(); ++index) {
      if (values[node.operands[index]].is_parameter)
        (index >= kFirstWeight && index < end ? found : others).insert(node.operands[index]);
    }
  }
  std::vector<int> only;
  std::ranges::set_difference(found, others, std::back_inserter(only));
  return only;
}

int64_t Graph::row_count() const {
  const auto batch = std::ranges::find_if(values, &Value::is_batch);
  return batch == values.end() ? 1 : batch->type.shape[0];
}

TensorPlan unsplit_plan(const Graph& graph, int rank_count) {
  TensorPlan plan{Mesh::of_shape({1, rank_count}, {"dp", "tp"})};
  for (int value = 0, count = graph.parameter_count(); value < count; ++value)
    plan.parameters.push_back(Layout::replicated(graph.values[value].type.shape));
  return plan;
}

}  // namespace shardwright
