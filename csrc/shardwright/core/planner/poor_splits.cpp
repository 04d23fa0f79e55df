#include "shardwright/core/planner/poor_splits.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "shardwright/core/error.h"
#include "shardwright/core/planner/describe.h"

namespace shardwright {
namespace {

class PoorSplitFinder {
 public:
  PoorSplitFinder(const Usage& usage, const Ties& ties, const TensorSplit& split)
      : usage_(usage),
        graph_(usage.graph),
        ties_(ties),
        split_(split),
        call_of_(innermost_calls(usage.calls, graph_.nodes.size())),
        first_reader_(split.plan.parameters.size(), -1) {
    for (int node = static_cast<int>(graph_.nodes.size()); node-- > 0;) {
      for (const int value : graph_.nodes[node].operands) {
        if (value < std::ssize(first_reader_)) first_reader_[value] = node;
      }
    }
    for (int value = 0; value < std::ssize(first_reader_); ++value) {
      for (const int member : ties.classes_in(value)) ++parameter_counts_[member];
    }
  }

  std::vector<PoorSplit> find() && {
    find_whole_weights();
    find_gathered_results();
    const int64_t least_size = usual_sum_size() / 2;
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (usage_.folding.nodes[node] == node) note_gathered_operand(node, least_size);
    }
    for (const ModuleCall& call : usage_.calls) {
      if (call.is_block && call.nodes.size() > 0 &&
          usage_.folding.nodes[call.nodes.begin] == call.nodes.begin)
        note_many_collectives(call);
    }
    return std::move(found_);
  }

 private:
  const std::string& module_of(int node) const { return usage_.calls[call_of_[node]].path; }

  void add(const std::string& module, std::string reason) {
    if (std::ranges::count(found_, module, &PoorSplit::module) == 0)
      found_.push_back({module, std::move(reason)});
  }

  std::string operator_in_module(int node) const {
    const std::string& module = module_of(node);
    return concatenate(graph_.nodes[node].operator_name(), " in ",
                       module.empty() ? "the model's forward" : module);
  }

  // The hidden features are in every weight, so the class that fewest weights have says most. One
  // that merely counts a few fused parts says nothing.
  std::string why_whole(int value) const {
    constexpr int64_t kMostParts = 3;
    std::set<std::tuple<bool, int, int>> causes;
    for (const int member : ties_.classes_in(value)) {
      const auto count = parameter_counts_.find(member);
      if (count == parameter_counts_.end() || !ties_.is_whole(member)) continue;
      causes.emplace(ties_.extent(member) <= kMostParts, count->second,
                     ties_.node_that_needs_whole(member));
    }
    if (causes.empty()) return "no split of its features fits those of the layers around it";
    const int cause = std::get<2>(*causes.begin());
    if (cause < 0) return "one weight mixes those features with each other";
    const Graph::Node& node = graph_.nodes[cause];
    return operator_in_module(cause) +
           (!node.signature          ? " has no rule, and takes only whole tensors"
            : node.signature->pieces ? " cuts or joins parts that have no heads in common"
                                     : " needs those features whole");
  }

  void find_whole_weights() {
    constexpr double kLeastShare = 0.1;
    double total = 0;
    std::map<int, double> whole;
    for (int value = 0; value < std::ssize(first_reader_); ++value) {
      if (first_reader_[value] < 0) continue;
      const auto size = static_cast<double>(element_count(graph_.values[value].type.shape));
      total += size;
      if (!split_.plan.parameters[value]->is_split()) whole[usage_.folding.values[value]] += size;
    }
    for (const auto& [value, size] : whole) {
      if (size < kLeastShare * total || first_reader_[value] < 0) continue;
      add(module_of(first_reader_[value]),
          concatenate("keeps ", std::lround(100 * size / total),
                      "% of the model's weights whole on every rank, because ", why_whole(value)));
    }
  }

  void find_gathered_results() {
    for (const Constraint& constraint : split_.plan.constraints) {
      if (constraint.call < 0 || !constraint.layout->is_replicated() ||
          usage_.folding.values[constraint.value] != constraint.value)
        continue;
      add(usage_.calls[constraint.call].path,
          "has its result gathered, because " + why_whole(constraint.value));
    }
  }

  // The median number of elements in a pending sum, which is that of a transformer's hidden states.
  int64_t usual_sum_size() const {
    std::vector<int64_t> sizes;
    for (const NodeTrace& trace : split_.trace.nodes) {
      for (const LayoutRef& layout : trace.arrivals) {
        if (layout && !layout->pending().empty()) sizes.push_back(element_count(layout->shape()));
      }
    }
    std::ranges::sort(sizes);
    return sizes.empty() ? 0 : sizes[sizes.size() / 2];
  }

  void note_gathered_operand(int index, int64_t least_size) {
    const Graph::Node& node = graph_.nodes[index];
    const NodeTrace& trace = split_.trace.nodes[index];
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      if ((node.signature && !node.signature->operands[operand].is_read) ||
          !trace.arrivals[operand]->is_split() || trace.strategy->operands[operand]->is_split() ||
          element_count(trace.arrivals[operand]->shape()) < least_size)
        continue;
      add(module_of(index), concatenate("gathers an operand of ", node.operator_name(),
                                        node.signature ? ", which cannot take it split that way"
                                                       : ", which has no rule"));
    }
  }

  void note_many_collectives(const ModuleCall& block) {
    // Twice those of a plain transformer block.
    constexpr int64_t kMostCollectives = 8;
    int64_t total = 0;
    std::map<std::string, int64_t> by_module;
    for (auto node = static_cast<int>(block.nodes.begin); node < block.nodes.end; ++node) {
      const std::vector<Collective>& own = split_.trace.nodes[node].collectives;
      auto count = std::ssize(own);
      // A scan gathers its operands as one, and so also scatters their gradients as one.
      const auto gathers = std::ranges::count(own, StepKind::kAllGather, &Collective::kind);
      if (graph_.nodes[node].inner_work && gathers > 1) count -= 2 * (gathers - 1);
      total += count;
      by_module[module_of(node)] += count;
    }
    if (total <= kMostCollectives) return;
    const auto most = std::ranges::max_element(by_module, {}, [](auto& own) { return own.second; });
    add(block.path, concatenate("takes about ", total, " collectives in a step, ", most->second,
                                " of them in ", most->first));
  }

  const Usage& usage_;
  const Graph& graph_;
  const Ties& ties_;
  const TensorSplit& split_;
  std::vector<int> call_of_;
  std::vector<int> first_reader_;
  std::map<int, int> parameter_counts_;
  std::vector<PoorSplit> found_;
};

}  // namespace

std::vector<PoorSplit> find_poor_splits(const Usage& usage, const Ties& ties,
                                        const TensorSplit& split) {
  return PoorSplitFinder(usage, ties, split).find();
}

}  // namespace shardwright
