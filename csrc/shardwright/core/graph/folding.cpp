#include "shardwright/core/graph/folding.h"

#include <map>
#include <numeric>

namespace shardwright {
namespace {

// A block without its names. Values count in the order in which it first meets them.
struct Outline {
  std::string text;
  std::vector<int> values;
};

Outline outline_of(const Graph& graph, Range nodes) {
  Outline outline;
  std::map<int, size_t> numbers;
  const auto write = [&](int value) {
    if (value < 0) return;
    const auto [entry, is_new] = numbers.try_emplace(value, outline.values.size());
    outline.text += " " + std::to_string(entry->second);
    if (!is_new) return;
    outline.values.push_back(value);
    const Graph::Value& own = graph.values[value];
    outline.text += own.is_trained ? 't' : own.is_parameter ? 'p' : 'v';
    outline.text += std::to_string(own.type.element_size);
    for (const int64_t extent : own.type.shape) outline.text += "x" + std::to_string(extent);
  };
  for (int64_t index = nodes.begin; index < nodes.end; ++index) {
    const Graph::Node& node = graph.nodes[index];
    outline.text += "\n" + node.name + (node.signature ? to_string(*node.signature) : "");
    for (const int value : node.operands) write(value);
    for (const int value : node.results) write(value);
  }
  return outline;
}

}  // namespace

Folding fold_blocks(const Graph& graph, const ModuleCalls& calls) {
  Folding folding{std::vector<int>(graph.nodes.size()), std::vector<int>(graph.values.size())};
  std::iota(folding.nodes.begin(), folding.nodes.end(), 0);
  std::iota(folding.values.begin(), folding.values.end(), 0);
  std::map<std::string, std::pair<int64_t, std::vector<int>>> firsts;
  for (const ModuleCall& call : calls) {
    if (!call.is_block) continue;
    Outline outline = outline_of(graph, call.nodes);
    const auto& [first_node, first_values] =
        firsts.try_emplace(std::move(outline.text), call.nodes.begin, outline.values).first->second;
    for (int64_t node = call.nodes.begin; node < call.nodes.end; ++node) {
      const int twin = folding.nodes[node] = static_cast<int>(first_node + node - call.nodes.begin);
      const std::vector<int>& results = graph.nodes[node].results;
      for (size_t index = 0; index < results.size(); ++index) {
        if (results[index] >= 0) folding.values[results[index]] = graph.nodes[twin].results[index];
      }
    }
    // Its inputs belong to whatever made them.
    for (size_t index = 0; index < outline.values.size(); ++index) {
      if (graph.values[outline.values[index]].is_parameter)
        folding.values[outline.values[index]] = folding.values[first_values[index]];
    }
  }
  return folding;
}

}  // namespace shardwright
