#include "shardwright/core/search/sample_mixing.h"

#include <algorithm>

#include "shardwright/core/reshard/plan.h"
#include "shardwright/core/rules/strategy.h"
#include "shardwright/core/rules/table.h"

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

// Where a signature counts rows: its factor is `outer` x rows x the rest.
struct RowFactor {
  int factor = 0;
  int64_t outer = 1;

  bool operator==(const RowFactor&) const = default;
};

class RowTrace {
 public:
  RowTrace(const Graph& graph, const RowHints& hints)
      : graph_(graph),
        hints_(hints),
        rows_(graph.row_count()),
        is_row_number_(graph.values.size()),
        is_selection_(graph.values.size()) {
    flow_.dims.resize(graph.values.size());
    flow_.is_crossed.resize(graph.values.size());
    for (const int value : hints.row_numbers) is_row_number_[value] = true;
    for (int value = 0; value < std::ssize(graph.values); ++value)
      flow_.dims[value] = graph.values[value].is_batch ? SampleDim{} : hinted(value);
  }

  RowFlow run() && {
    for (const Graph::Node& node : graph_.nodes) {
      if (!follow_batch_norm(node) && !follow_view_in_place(node)) follow(node);
    }
    return std::move(flow_);
  }

 private:
  // How the rows enter one call.
  struct Entry {
    std::optional<RowFactor> place;
    // Whether the place is that of an operand whose elements are read.
    bool has_rows = false;
    bool is_crossed = false;
    std::vector<int> reads;
  };

  std::optional<SampleDim> hinted(int value) const {
    const auto hint = hints_.growing_dims.find(value);
    if (hint == hints_.growing_dims.end() || hint->second < 0) return std::nullopt;
    return SampleDim{hint->second, 1};
  }

  std::optional<RowFactor> factor_of(const Signature& signature, size_t operand,
                                     SampleDim rows) const {
    int64_t outer = rows.outer;
    for (const int factor : signature.operands[operand].dims[rows.dim]) {
      const int64_t extent = signature.factors[factor].extent;
      if (extent % (outer * rows_) == 0) return RowFactor{factor, outer};
      if (outer % extent != 0) break;
      outer /= extent;
    }
    return std::nullopt;
  }

  static std::optional<SampleDim> dim_of(const Signature& signature, size_t result,
                                         RowFactor place) {
    const FactorDims& dims = signature.results[result].dims;
    for (int dim = 0; dim < std::ssize(dims); ++dim) {
      int64_t outer = place.outer;
      for (const int factor : dims[dim]) {
        if (factor == place.factor) return SampleDim{dim, outer};
        outer *= signature.factors[factor].extent;
      }
    }
    return std::nullopt;
  }

  // The operand that picks each row from itself, as in x[arange(len(x)), last], or -1.
  int own_row_index(const Graph::Node& node) const {
    const std::string_view name = node.operator_name();
    if (name != "index" && name != "index_put" && name != "_index_put_impl") return -1;
    const std::optional<SampleDim>& rows = flow_.dims[node.operands[0]];
    const std::vector<int> indices = node.call.operand_list("indices");
    if (!rows || rows->dim >= std::ssize(indices) || node.call.shape(0)[rows->dim] != rows_)
      return -1;
    const int index = indices[rows->dim];
    return index >= 0 && is_row_number_[node.operands[index]] ? index : -1;
  }

  Entry enter(const Graph::Node& node) const {
    const std::string_view name = node.operator_name();
    const int own_index = node.signature ? own_row_index(node) : -1;
    // Their rules keep indices whole, though each index is looked up on its own.
    const bool looks_up = own_index >= 0 || name == "index" || name == "index_select";
    Entry entry;
    std::optional<RowFactor> unread_place;
    for (int index = 0; index < std::ssize(node.operands); ++index) {
      const int value = node.operands[index];
      const bool is_read = !node.signature || node.signature->operands[index].is_read;
      if (index != own_index && (is_read || node.call.operands[index].written))
        entry.reads.push_back(value);
      const std::optional<SampleDim>& rows = flow_.dims[value];
      if (!rows || (index == 0 && own_index >= 0)) continue;
      std::optional<RowFactor> place;
      if (node.signature) place = factor_of(*node.signature, index, *rows);
      if (!is_read) {
        unread_place = place;
        continue;
      }
      entry.is_crossed = entry.is_crossed || !place || (entry.place && entry.place != place) ||
                         (node.signature->factors[place->factor].splitting == Splitting::kNever &&
                          !(looks_up && index > 0));
      entry.has_rows = true;
      if (!entry.place) entry.place = place;
    }
    if (!entry.has_rows) entry.place = unread_place;
    if (own_index >= 0 && name != "index")
      entry.place = factor_of(*node.signature, 0, required(flow_.dims[node.operands[0]]));
    return entry;
  }

  // Batch norm has no rule. It keeps rows apart if it is frozen, or if they are its channels, as
  // instance norm makes them.
  bool follow_batch_norm(const Graph::Node& node) {
    if (!node.operator_name().ends_with("batch_norm")) return false;
    const std::optional<SampleDim> rows = flow_.dims[node.operands[0]];
    if (!rows || (node.call.integer("training") != 0 && rows->dim != 1)) return false;
    flow_.dims[node.results[0]] = rows;
    flow_.reads.push_back(node.operands);
    return true;
  }

  // `unsqueeze_` and the like move the rows as their views do.
  bool follow_view_in_place(const Graph::Node& node) {
    const std::string name(node.operator_name());
    if (node.signature ||
        (name != "unsqueeze" && name != "squeeze" && name != "t" && name != "transpose"))
      return false;
    Graph::Node view = node;
    view.call.operands[0].written = false;
    view.signature = signature_of(*rule_table().find(name, "int"), view.call);
    follow(view);
    return true;
  }

  void follow(const Graph::Node& node) {
    Entry entry = enter(node);
    const auto is_selection = [&](int value) { return is_selection_[value]; };
    const bool selects =
        node.needs_data || (!entry.has_rows && std::ranges::any_of(node.operands, is_selection));
    const bool copies = node.is_view || node.operator_name() == "_to_copy";
    for (size_t index = 0; index < node.results.size(); ++index) {
      const int value = node.results[index];
      if (value < 0) continue;
      std::optional<SampleDim> rows;
      if (entry.place && node.signature) rows = dim_of(*node.signature, index, *entry.place);
      bool is_crossed = entry.is_crossed || (entry.has_rows && !rows);
      if (const auto hint = hints_.growing_dims.find(value);
          hint != hints_.growing_dims.end() && hint->second != (rows ? rows->dim : -1)) {
        is_crossed = is_crossed || entry.has_rows;
        rows = selects ? std::nullopt : hinted(value);
      }
      if (node.is_random) {
        const bool is_keyed =
            graph_.values[value].type.shape.empty() || (rows && rows->dim == 0 && rows->outer == 1);
        is_crossed = is_crossed || !is_keyed || !node.signature;
      }
      flow_.dims[value] = rows;
      flow_.is_crossed[value] = is_crossed;
      is_selection_[value] = selects;
      if (copies && !is_crossed && is_row_number_[node.operands[0]]) is_row_number_[value] = true;
    }
    flow_.reads.push_back(std::move(entry.reads));
  }

  const Graph& graph_;
  const RowHints& hints_;
  int64_t rows_;
  RowFlow flow_;
  std::vector<bool> is_row_number_;
  // Whether a value's size depends on data, as that of x[mask] does, and so grows only by chance.
  std::vector<bool> is_selection_;
};

}  // namespace

RowFlow follow_rows(const Graph& graph, const RowHints& hints) {
  return RowTrace(graph, hints).run();
}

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
  const RowFlow flow = follow_rows(graph, {});
  for (size_t index = 0; index < values.size(); ++index) {
    if (values[index] >= 0) dims[index] = flow.dims.at(values[index]);
  }
  return dims;
}

}  // namespace shardwright
