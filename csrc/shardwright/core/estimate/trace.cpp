#include "shardwright/core/estimate/trace.h"

#include <algorithm>

#include "shardwright/core/context/exchanges.h"
#include "shardwright/core/layout/constraint.h"
#include "shardwright/core/rules/loss_statistics.h"

namespace shardwright {
namespace {

// Between the marks of an exchange each rank of cp does a share of the work, as if it had a share
// of the rows. So the marks move the split there and back for free, and `Spreading` has the
// traffic.
Strategy across_marks(const Graph::Node& node, Strategy strategy, const Parts& context) {
  const bool opens = node.name == exchange::kDealOutHeads || node.name == exchange::kFetchEdge;
  if (!opens && node.name != exchange::kCollectHeads && node.name != exchange::kDropEdge)
    return strategy;
  const int64_t tokens = required(node.call.integer("tokens"));
  std::vector<DimLayout> dims = strategy.results[0]->dims();
  DimLayout& from = dims[opens ? tokens : 0];
  DimLayout& to = dims[opens ? 0 : tokens];
  if (!overlap(parts_of(from), context)) return strategy;
  from = split_before(from, context);
  to = split_further(to, context);
  strategy.results[0] = Layout::make(std::move(dims), strategy.results[0]->pending());
  return strategy;
}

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

  Trace run(const TraceSetting& setting) && {
    const std::vector<Crossing>& crossings = setting.crossings;
    if (const int input = setting.split_input; input >= 0) {
      std::vector<DimLayout> dims = layouts_[input]->dims();
      dims[1] = split_further(dims[1], {plan_.mesh.whole_axis(0)});
      layouts_[input] = Layout::make(std::move(dims));
    }
    trace_.crossings.resize(crossings.size());
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      end_constraints(index);
      begin_constraints(index, true);
      for (size_t crossing = 0; crossing < crossings.size(); ++crossing) {
        if (crossings[crossing].node == index)
          send(crossings[crossing].value, trace_.crossings[crossing][0]);
      }
      begin_constraints(index, false);
      run_node(index);
    }
    // A step reads its loss.
    for (const int value : usage_.calls[0].outputs) {
      if (value < 0 || !graph_.values[value].type.shape.empty() || graph_.nodes.empty()) continue;
      moves_.add(trace_.nodes.back().collectives, value, layout_now(value), Layout::replicated({}),
                 Work::kForward);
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

  void send(int value, TransferTrace& transfer) {
    const LayoutRef from = layout_now(value);
    layouts_[value] = from->with_pending({});
    moves_.add(transfer.collectives, value, from, layouts_[value], Work::kForward);
    transfer.bytes = shards_.bytes(value, *layouts_[value]);
  }

  void end_constraints(int node) {
    for (auto [entry, end] = ending_.equal_range(node); entry != end; ++entry) {
      if (const LayoutRef& from = trace_.constrained_from[entry->second])
        layouts_[plan_.constraints[entry->second].value] = from;
    }
  }

  void begin_constraints(int node, bool of_results) {
    for (auto [entry, end] = beginning_.equal_range(node); entry != end; ++entry) {
      const Constraint& constraint = plan_.constraints[entry->second];
      if (ends_module(constraint) != of_results) continue;
      NodeTrace& own = trace_.nodes[of_results ? node - 1 : node];
      const int value = constraint.value;
      const LayoutRef from = trace_.constrained_from[entry->second] = layout_now(value);
      if (!changes_split(trace_, plan_, entry->second)) continue;
      layouts_[value] =
          constrained_layout(*from, *constraint.layout, plan_.mesh, {plan_.mesh.whole_axis(0)});
      moves_.add(own.collectives, value, from, layouts_[value], Work::kForward);
      const Amount bytes = shards_.bytes(value, *layouts_[value]);
      if (!usage_.software.regathers_inputs || !from->is_split())
        trace_.bytes[value] = trace_.bytes[usage_.values[value].storage] = bytes;
      own.kernels.push_back(constraint_kernel(bytes, Work::kForward));
    }
  }

  // Under cp, attention leaves the tokens where they are. `Spreading` has its exchanges.
  Strategy strategy_at(int index, std::vector<LayoutRef> layouts) const {
    const Graph::Node& node = graph_.nodes[index];
    const Parts context = simplified({plan_.mesh.whole_axis(0)});
    if (usage_.nodes[index].derivative.family != Derivative::Family::kAttention ||
        node.call.dim_count(0) != 4 || !overlap(parts_of(layouts[0]->dims()[2]), context))
      return across_marks(node, strategy_for(graph_, node, layouts, moves_), context);
    const auto split_tokens = [](LayoutRef& layout, const Parts& parts) {
      std::vector<DimLayout> dims = layout->dims();
      dims[2] = {whole_factor(layout->shape()[2])};
      if (!parts.empty()) dims[2] = split_further(dims[2], parts);
      layout = Layout::make(std::move(dims), layout->pending());
    };
    for (size_t operand = 0; operand < 3; ++operand) split_tokens(layouts[operand], {});
    Strategy strategy = strategy_for(graph_, node, layouts, moves_);
    for (size_t operand = 0; operand < 3; ++operand)
      split_tokens(strategy.operands[operand], context);
    split_tokens(strategy.results[0], context);
    return strategy;
  }

  void run_node(int index) {
    const Graph::Node& node = graph_.nodes[index];
    NodeTrace& own = trace_.nodes[index];
    for (const int value : node.operands) own.arrivals.push_back(layout_now(value));
    std::shared_ptr<const Strategy>& known =
        strategies_[{usage_.folding.nodes[index], own.arrivals}];
    if (!known) known = std::make_shared<const Strategy>(strategy_at(index, own.arrivals));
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
    if (node.inner_work) {
      const Amount share = share_of_scan(shards_, node, *own.strategy->results[0]);
      (usage.has_gradient ? own.kept : own.forward_scratch) += share * node.inner_work->kept_bytes;
      own.forward_scratch += share * node.inner_work->scratch_bytes;
      own.backward_scratch += share * node.inner_work->scratch_bytes;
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
  return from && from->dims() != constrained_layout(*from, *plan.constraints[constraint].layout,
                                                    plan.mesh, {plan.mesh.whole_axis(0)})
                                     ->dims();
}

std::optional<Collective> own_collective(const Shards& shards, int index,
                                         const Strategy& strategy) {
  const Graph::Node& node = shards.usage().graph.nodes[index];
  if (!node.signature || node.signature->finished_factor < 0 || strategy.factors.empty()) return {};
  const DimLayout& classes = strategy.factors[node.signature->finished_factor];
  if (!is_split(classes)) return {};
  const Parts parts = parts_of(classes);
  Shape others = shards.shape(*strategy.operands[0]);
  others.erase(others.begin() + node.signature->finished_factor);
  const auto rows = static_cast<double>(element_count(others));
  const double bytes = rows * kLossStatisticCount * sizeof(float) * position_count(parts);
  return Collective{StepKind::kAllGather, Work::kForward, parts,
                    shards.scaled(node.operands[0], bytes)};
}

Parts working_parts(const Strategy& strategy) {
  Parts parts;
  for (const DimLayout& factor : strategy.factors)
    std::ranges::copy(parts_of(factor), std::back_inserter(parts));
  return as_set(parts);
}

Trace trace_step(const Shards& shards, const TensorPlan& plan, const Network& network,
                 const TraceSetting& setting) {
  Moves moves(shards, plan.mesh, network);
  Trace trace = ForwardTrace(shards, plan, moves).run(setting);
  trace_backward(trace, shards, plan, moves, setting);
  return trace;
}

}  // namespace shardwright
