#include "shardwright/core/estimate/trace.h"

#include <algorithm>

namespace shardwright {
namespace {

class ForwardTrace {
 public:
  ForwardTrace(const Shards& shards, const TensorPlan& plan, Moves& moves)
      : shards_(shards),
        usage_(shards.usage()),
        graph_(usage_.graph),
        plan_(plan),
        moves_(moves),
        layouts_(plan.parameters),
        is_reduced_(graph_.values.size()) {
    layouts_.resize(graph_.values.size());
    trace_.nodes.resize(graph_.nodes.size());
    trace_.bytes.resize(graph_.values.size());
    trace_.constrained_from.resize(plan.constraints.size());
    for (int value = 0; value < std::ssize(layouts_); ++value) {
      if (usage_.values[value].maker >= 0) continue;
      if (!layouts_[value]) layouts_[value] = Layout::replicated(graph_.values[value].type.shape);
      trace_.bytes[value] = shards.bytes(value, *layouts_[value]);
    }
    for (size_t index = 0; index < plan.constraints.size(); ++index) {
      const Range nodes = plan.constraints[index].nodes;
      if (nodes.size() == 0) continue;
      beginning_.emplace(nodes.begin, index);
      ending_.emplace(nodes.end, index);
    }
  }

  Trace run() && {
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      apply_constraints(index);
      run_node(index);
    }
    add_lifetimes();
    return std::move(trace_);
  }

 private:
  // A pending sum is reduced once, for all of its views.
  LayoutRef layout_now(int value) const {
    const LayoutRef& layout = layouts_[value];
    const bool is_known = !layout->pending().empty() && is_reduced_[usage_.values[value].storage];
    return is_known ? layout->with_pending({}) : layout;
  }

  void apply_constraints(int node) {
    for (auto [entry, end] = ending_.equal_range(node); entry != end; ++entry) {
      if (const LayoutRef& from = trace_.constrained_from[entry->second])
        layouts_[plan_.constraints[entry->second].value] = from;
    }
    for (auto [entry, end] = beginning_.equal_range(node); entry != end; ++entry) {
      const Constraint& constraint = plan_.constraints[entry->second];
      const int value = constraint.value;
      const LayoutRef from = trace_.constrained_from[entry->second] = layout_now(value);
      if (!changes_split(trace_, plan_, entry->second)) continue;
      moves_.add(trace_.nodes[node].collectives, value, from, constraint.layout, Work::kForward);
      layouts_[value] = constraint.layout;
      const Amount bytes = shards_.bytes(value, *constraint.layout);
      if (!usage_.regathers_inputs || !from->is_split())
        trace_.bytes[value] = trace_.bytes[usage_.values[value].storage] = bytes;
      trace_.nodes[node].kernels.push_back(constraint_kernel(bytes, Work::kForward));
    }
  }

  void run_node(int index) {
    const Graph::Node& node = graph_.nodes[index];
    NodeTrace& own = trace_.nodes[index];
    for (const int value : node.operands) own.arrivals.push_back(layout_now(value));
    std::shared_ptr<const Strategy>& known =
        strategies_[{usage_.folding.nodes[index], own.arrivals}];
    if (!known)
      known = std::make_shared<const Strategy>(strategy_for(graph_, node, own.arrivals, moves_));
    own.strategy = known;

    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const int value = node.operands[operand];
      const LayoutRef& to = known->operands[operand];
      const bool is_read = !node.signature || node.signature->operands[operand].is_read;
      if (!is_read || to == own.arrivals[operand]) continue;
      const size_t before = own.collectives.size();
      moves_.add(own.collectives, value, layout_now(value), to, Work::kForward);
      if (own.collectives.size() == before) continue;
      own.forward_scratch += shards_.bytes(value, *to);
      if (own.collectives[before].kind == StepKind::kAllReduce)
        is_reduced_[usage_.values[value].storage] = true;
    }
    std::vector<LayoutRef> results = known->results;
    for (size_t result = 0; result < node.results.size(); ++result) {
      const int value = node.results[result];
      if (value < 0) results[result] = nullptr;
      if (value < 0) continue;
      layouts_[value] = results[result];
      trace_.bytes[value] = shards_.bytes(value, *results[result]);
    }
    std::ranges::copy(kernels_of(shards_, index, known->operands, results),
                      std::back_inserter(own.kernels));
    if (const auto reduction = own_collective(shards_, index, *known))
      own.collectives.push_back(*reduction);
    add_special_memory(index);
  }

  void add_special_memory(int index) {
    const Graph::Node& node = graph_.nodes[index];
    const Usage::Node& usage = usage_.nodes[index];
    NodeTrace& own = trace_.nodes[index];
    if (usage.derivative.is_product()) own.product = trace_.bytes[node.results[0]];
    if (usage.may_defer) {
      const int input = node.operands[node.operands.size() - 2];
      own.kept_for_weight = trace_.bytes[node.results[0]];
      if (usage_.storage_of(input).keeper == index) own.kept_for_weight += trace_.bytes[input];
    }
    if (usage.derivative.family == Derivative::Family::kExperts) {
      const RoutedSizes sizes = routed_sizes(shards_, node, own.strategy->operands);
      // The gate keeps its activation too.
      (usage.has_gradient ? own.kept : own.forward_scratch) +=
          sizes.tokens * 2 + sizes.features * (4.0 / 3);
      own.product = sizes.tokens + sizes.features * (2.0 / 3);
      own.forward_scratch += sizes.tokens;
      own.backward_scratch += sizes.tokens * 2;
    }
    if (usage.derivative.family == Derivative::Family::kLoss && usage.has_gradient) {
      const Amount scores = shards_.bytes(node.operands[0], *own.strategy->operands[0]);
      own.kept += scores;
      // PyTorch's own loss first makes the gradient of the log-probabilities.
      if (own.collectives.empty()) own.backward_scratch += scores;
    }
  }

  // A storage is scratch from its making until its last use, or until a node keeps it.
  void add_lifetimes() {
    std::vector<Amount> changes(graph_.nodes.size() + 1);
    for (int value = 0; value < std::ssize(layouts_); ++value) {
      const Usage::Value& usage = usage_.values[value];
      if (usage.storage != value || usage.maker < 0 || usage.is_virtual) continue;
      changes[usage.maker] += trace_.bytes[value];
      changes[usage.keeper >= 0 ? usage.keeper : usage.last_use + 1] += trace_.bytes[value] * -1;
      if (usage.keeper >= 0) trace_.nodes[usage.keeper].kept += trace_.bytes[value];
    }
    Amount live;
    for (size_t index = 0; index < graph_.nodes.size(); ++index)
      trace_.nodes[index].forward_scratch += live += changes[index];
  }

  const Shards& shards_;
  const Usage& usage_;
  const Graph& graph_;
  const TensorPlan& plan_;
  Moves& moves_;
  Trace trace_;
  std::vector<LayoutRef> layouts_;
  std::vector<bool> is_reduced_;
  std::multimap<int64_t, size_t> beginning_;
  std::multimap<int64_t, size_t> ending_;
  std::map<std::pair<int, std::vector<LayoutRef>>, std::shared_ptr<const Strategy>> strategies_;
};

}  // namespace

Strategy strategy_for(const Graph& graph, const Graph::Node& node,
                      const std::vector<LayoutRef>& layouts, const Moves& moves) {
  if (node.signature && !std::ranges::all_of(layouts, &Layout::is_replicated))
    return choose_strategy(
        {node.call, *node.signature, layouts, moves.mesh(), false, moves.network()});
  Strategy whole;
  for (const LayoutRef& layout : layouts)
    whole.operands.push_back(Layout::replicated(layout->shape()));
  for (const int value : node.results)
    whole.results.push_back(value < 0 ? nullptr
                                      : Layout::replicated(graph.values[value].type.shape));
  return whole;
}

bool changes_split(const Trace& trace, const TensorPlan& plan, size_t constraint) {
  const LayoutRef& from = trace.constrained_from[constraint];
  return from && from->dims() != plan.constraints[constraint].layout->dims();
}

std::optional<Collective> own_collective(const Shards& shards, int index,
                                         const Strategy& strategy) {
  const Graph::Node& node = shards.usage().graph.nodes[index];
  if (!node.signature || node.signature->finished_factor < 0 || strategy.factors.empty()) return {};
  const DimLayout& classes = strategy.factors[node.signature->finished_factor];
  if (!is_split(classes)) return {};
  constexpr double kStatisticsOfRow = 4;
  const Parts parts = parts_of(classes);
  const double rows = static_cast<double>(strategy.operands[0]->largest_local_count()) /
                      static_cast<double>(largest_local_extent(classes));
  const double bytes = rows * kStatisticsOfRow * sizeof(float) * position_count(parts);
  return Collective{StepKind::kAllGather, Work::kForward, parts,
                    shards.scaled(node.operands[0], bytes)};
}

Parts working_parts(const Strategy& strategy) {
  Parts parts;
  for (const DimLayout& factor : strategy.factors)
    std::ranges::copy(parts_of(factor), std::back_inserter(parts));
  return as_set(parts);
}

Trace trace_step(const Shards& shards, const TensorPlan& plan, const Network& network) {
  Moves moves(shards, plan.mesh, network);
  Trace trace = ForwardTrace(shards, plan, moves).run();
  trace_backward(trace, shards, plan, moves);
  return trace;
}

}  // namespace shardwright
