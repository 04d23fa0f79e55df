#include "shardwright/core/search/places.h"

#include <algorithm>
#include <numeric>

namespace shardwright {
namespace {

bool only_renames(const Usage& usage, const Ties& ties, int index) {
  const Graph::Node& node = usage.graph.nodes[index];
  const auto is_whole = [](const Signature::FactorInfo& factor) {
    return factor.extent > 1 && factor.splitting != Splitting::kAny;
  };
  return usage.nodes[index].derivative.family == Derivative::Family::kView && node.signature &&
         node.operands.size() == 1 && node.results.size() == 1 &&
         ties.has_classes(node.operands[0]) && ties.has_classes(node.results[0]) &&
         std::ranges::none_of(node.signature->factors, is_whole) &&
         ties.classes_in(node.operands[0]) == ties.classes_in(node.results[0]);
}

class PlaceFinder {
 public:
  explicit PlaceFinder(Places& places)
      : found_(places),
        usage_(places.usage),
        ties_(places.ties),
        place_of_node_(usage_.nodes.size(), -1),
        readers_(usage_.values.size()) {}

  void run() {
    for (int value = 0, count = usage_.graph.parameter_count(); value < count; ++value)
      add_tensor(value);
    for (int node = 0; node < std::ssize(usage_.nodes); ++node) add_node(node);
    for (const int value : usage_.calls[0].outputs) {
      if (ties_.has_classes(value) && readers_[found_.base_of[value]].empty())
        found_.outputs.insert(found_.base_of[value]);
    }
    sort_classes();
    find_gates();
  }

 private:
  int place_for(int& known, bool is_operator, int index) {
    if (known < 0) {
      known = static_cast<int>(found_.places.size());
      found_.places.push_back({is_operator, index});
    }
    ++found_.places[known].count;
    return known;
  }

  void add_tensor(int value) {
    found_.place_of[value] = place_for(found_.place_of[usage_.folding.values[value]], false, value);
  }

  void add_link(int value, int operation, bool is_result, size_t index) {
    const int tensor = found_.place_of[found_.base_of[value]];
    const auto [entry, is_new] =
        links_.try_emplace({tensor, operation, is_result, index}, found_.links.size());
    if (is_new) found_.links.push_back({tensor, operation, is_result, static_cast<int>(index)});
    ++found_.links[entry->second].count;
  }

  void add_node(int index) {
    const Graph::Node& node = usage_.graph.nodes[index];
    if (std::ranges::none_of(node.operands, [&](int value) { return ties_.has_classes(value); }))
      return;
    if (only_renames(usage_, ties_, index)) {
      found_.base_of[node.results[0]] = found_.base_of[node.operands[0]];
      return;
    }
    const int place = place_for(place_of_node_[usage_.folding.nodes[index]], true, index);
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const int value = node.operands[operand];
      if (!ties_.has_classes(value)) continue;
      if (node.signature && !node.signature->operands[operand].is_read) continue;
      add_link(value, place, false, operand);
      readers_[found_.base_of[value]].emplace_back(index, value);
    }
    for (size_t result = 0; result < node.results.size(); ++result) {
      if (node.results[result] < 0) continue;
      add_tensor(node.results[result]);
      add_link(node.results[result], place, true, result);
    }
  }

  void sort_classes() {
    std::set<int> in_parameters;
    for (int value = 0; value < std::ssize(usage_.values); ++value) {
      const Shape& shape = usage_.graph.values[value].type.shape;
      if (!ties_.has_classes(value) || shape.empty()) continue;
      const Ties::Product& classes = ties_.classes_in(value);
      std::set<int>& kind = usage_.values[value].is_weight ? in_parameters : found_.token_classes;
      kind.insert(classes.begin(), classes.end());
      if (usage_.values[value].has_samples && shape[0] == static_cast<int64_t>(usage_.row_count))
        found_.batch_classes.insert(ties_.dims_of(value)[0].begin(), ties_.dims_of(value)[0].end());
      for (const Ties::Product& dim : ties_.dims_of(value)) note_successors(dim);
    }
    for (const int member : in_parameters) found_.token_classes.erase(member);
  }

  void note_successors(const Ties::Product& dim) {
    for (size_t index = 1; index < dim.size(); ++index) {
      if (!ties_.is_whole(dim[index])) found_.successors.try_emplace(dim[index - 1], dim[index]);
    }
  }

  bool is_read_through(int gate, int64_t end, std::pair<int, int> reader) const {
    auto [node, value] = reader;
    while (value != gate && value != found_.base_of[value]) {
      node = usage_.values[value].maker;
      value = usage_.graph.nodes[node].operands[0];
    }
    return value == gate && node >= end;
  }

  bool is_gate(const ModuleCall& call, int value) const {
    if (!ties_.has_classes(value) || usage_.values[value].maker < call.nodes.begin ||
        usage_.storage_of(value).last_write >= 0 || usage_.values[value].is_weight) {
      return false;
    }
    // A layout that a plan stores must suit any number of samples.
    for (const Ties::Product& dim : ties_.dims_of(value)) {
      const auto is_batch = [&](int member) { return found_.batch_classes.contains(member); };
      if (std::ranges::any_of(dim, is_batch) && !std::ranges::all_of(dim, is_batch)) return false;
    }
    return std::ranges::all_of(readers_[found_.base_of[value]], [&](const auto& reader) {
      return is_read_through(value, call.nodes.end, reader);
    });
  }

  // Inner calls come later, and win.
  void find_gates() {
    std::map<std::string, int> call_counts;
    for (const ModuleCall& call : usage_.calls) ++call_counts[call.path];
    for (int index = 1; index < std::ssize(usage_.calls); ++index) {
      const ModuleCall& call = usage_.calls[index];
      if (call_counts[call.path] > 1) continue;
      for (int output = 0; output < std::ssize(call.outputs); ++output) {
        const int value = call.outputs[output];
        if (!is_gate(call, value)) continue;
        found_.gates[found_.base_of[value]] = {
            value, {call.nodes.end, std::ssize(usage_.nodes)}, nullptr, index, true, output};
      }
    }
  }

  Places& found_;
  const Usage& usage_;
  const Ties& ties_;
  std::vector<int> place_of_node_;
  std::map<std::tuple<int, int, bool, size_t>, size_t> links_;
  // By base: each node that reads it, and the view that it reads.
  std::vector<std::vector<std::pair<int, int>>> readers_;
};

}  // namespace

Places::Places(const Usage& own_usage, const Ties& own_ties)
    : usage(own_usage),
      ties(own_ties),
      base_of(usage.values.size()),
      place_of(usage.values.size(), -1) {
  std::iota(base_of.begin(), base_of.end(), 0);
  PlaceFinder(*this).run();
}

}  // namespace shardwright
