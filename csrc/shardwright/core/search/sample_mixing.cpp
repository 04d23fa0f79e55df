#include "shardwright/core/search/sample_mixing.h"

#include <algorithm>

#include "shardwright/core/reshard/plan.h"
#include "shardwright/core/rules/strategy.h"

namespace shardwright {
namespace {

// Follows the batch through the graph on an imagined mesh with one sample on each rank.
class BatchTrace {
 public:
  BatchTrace(const Graph& graph, int sample_count)
      : graph_(graph), mesh_(Mesh::of_shape({sample_count})), is_summary_(graph.values.size()) {
    for (const Graph::Value& value : graph.values) {
      std::vector<DimLayout> dims = Layout::replicated(value.type.shape)->dims();
      if (value.is_batch) dims[0] = {chunked_factor(sample_count, mesh_.all_axes())};
      layouts_.push_back(Layout::make(std::move(dims)));
    }
  }

  bool mixes(const Graph::Node& node) {
    std::vector<LayoutRef> layouts;
    bool has_samples = false;
    bool has_summary = false;
    for (const int value : node.operands) {
      layouts.push_back(layouts_[value]);
      has_samples = has_samples || carries_samples(value);
      has_summary = has_summary || is_summary_[value];
    }
    if (has_samples && (has_summary || !node.signature)) return true;
    if (has_summary) {
      if (!keeps_a_mean(node)) return true;
      for (const int value : node.results) {
        if (value >= 0) is_summary_[value] = true;
      }
    }
    if (!node.signature || std::ranges::none_of(layouts, &Layout::is_split)) return false;
    const Signature& signature = *node.signature;
    return follow(node, signature, choose_strategy({node.call, signature, layouts, mesh_}));
  }

  std::optional<SampleDim> sample_dim(int value) const {
    const std::vector<DimLayout>& dims = layouts_.at(value)->dims();
    for (int dim = 0; dim < std::ssize(dims); ++dim) {
      if (is_split(dims[dim]))
        return SampleDim{dim, dims[dim][0].is_split() ? 1 : dims[dim][0].extent};
    }
    return std::nullopt;
  }

 private:
  // Masks and positions are integers, and models inspect them across the batch to pick a kernel.
  bool is_real(int value) const { return graph_.values[value].type.kind >= NumberKind::kFloating; }
  bool carries_samples(int value) const { return layouts_[value]->is_split() && is_real(value); }

  // The replicas' losses can be averaged only if the loss is linear in what it sums over samples.
  bool keeps_a_mean(const Graph::Node& node) const {
    const bool gives_reals =
        std::ranges::any_of(node.results, [&](int value) { return value >= 0 && is_real(value); });
    int scaled_count = 0;
    for (size_t index = 0; index < node.operands.size(); ++index) {
      const int value = node.operands[index];
      if (!is_summary_[value]) {
        // A buffer would come to differ between replicas.
        if (node.call.operands[index].written && is_real(value)) return false;
        continue;
      }
      if (!is_real(value) && !gives_reals) continue;
      if (!is_real(value) || !node.signature) return false;
      const Linearity linearity = node.signature->operands[index].linearity;
      scaled_count += linearity == Linearity::kScaled ? 1 : 0;
      if (linearity == Linearity::kNone || scaled_count > 1) return false;
    }
    return true;
  }

  bool follow(const Graph::Node& node, const Signature& signature, const Strategy& strategy) {
    for (size_t index = 0; index < node.operands.size(); ++index) {
      const int value = node.operands[index];
      if (!carries_samples(value) || !signature.operands[index].is_read) continue;
      const ReshardPlan plan = plan_reshard(layouts_[value], strategy.operands[index], mesh_);
      if (std::ranges::any_of(plan, &Step::communicates)) return true;
    }
    for (size_t index = 0; index < node.results.size(); ++index) {
      const int value = node.results[index];
      if (value < 0) continue;
      const Layout& layout = *strategy.results[index];
      if (!layout.pending().empty()) {
        const bool is_total =
            element_count(layout.shape()) == 1 && layout.pending()[0].reduce == ReduceOp::kSum;
        if (is_real(value) && !is_total) return true;
        is_summary_[value] = true;
      }
      layouts_[value] = layout.with_pending({});
    }
    return false;
  }

  const Graph& graph_;
  Mesh mesh_;
  std::vector<LayoutRef> layouts_;
  // Whether a value derives from a reduction over all samples.
  std::vector<bool> is_summary_;
};

}  // namespace

std::optional<std::string> find_sample_mixing(const Graph& graph) {
  const auto batch = std::ranges::find_if(graph.values, &Graph::Value::is_batch);
  if (batch == graph.values.end()) return std::nullopt;
  BatchTrace trace(graph, static_cast<int>(batch->type.shape[0]));
  for (const Graph::Node& node : graph.nodes) {
    if (trace.mixes(node)) return node.name;
  }
  return std::nullopt;
}

std::vector<std::optional<SampleDim>> find_sample_dims(const Graph& graph,
                                                       const std::vector<int>& values) {
  std::vector<std::optional<SampleDim>> dims(values.size());
  const auto batch = std::ranges::find_if(graph.values, &Graph::Value::is_batch);
  if (batch == graph.values.end()) return dims;
  BatchTrace trace(graph, static_cast<int>(batch->type.shape[0]));
  for (const Graph::Node& node : graph.nodes) trace.mixes(node);
  for (size_t index = 0; index < values.size(); ++index) {
    if (values[index] >= 0) dims[index] = trace.sample_dim(values[index]);
  }
  return dims;
}

}  // namespace shardwright
