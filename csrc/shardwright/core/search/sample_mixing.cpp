#include "shardwright/core/search/sample_mixing.h"

#include <algorithm>

#include "shardwright/core/rules/table.h"

namespace shardwright {
namespace {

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
      entry.is_crossed =
          entry.is_crossed || !place || (entry.place && entry.place != place) ||
          (required(node.signature).factors[place->factor].splitting == Splitting::kNever &&
           !(looks_up && index > 0));
      entry.has_rows = true;
      if (!entry.place) entry.place = place;
    }
    if (!entry.has_rows) entry.place = unread_place;
    if (own_index >= 0 && name != "index")
      entry.place = factor_of(required(node.signature), 0, required(flow_.dims[node.operands[0]]));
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
