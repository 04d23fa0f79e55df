// A gradient lies as its value does, and is pending wherever ranks did different work with copies
// of that value. It stays pending until it meets an operator that is split over the same ranks,
// or a sum over them that the forward pass has reduced.

#include <algorithm>
#include <set>

#include "shardwright/core/estimate/trace.h"

namespace shardwright {
namespace {

Parts pending_parts(const Layout& layout) {
  return layout.pending().empty() ? Parts{} : layout.pending()[0].parts;
}

class BackwardTrace {
 public:
  BackwardTrace(Trace& trace, const Shards& shards, const TensorPlan& plan, Moves& moves)
      : trace_(trace),
        shards_(shards),
        usage_(shards.usage()),
        plan_(plan),
        moves_(moves),
        gradients_(usage_.values.size()),
        first_use_(plan.parameters.size(), -1) {
    trace_.pending_gradients.resize(plan.parameters.size());
    for (int index = static_cast<int>(usage_.nodes.size()); index-- > 0;) {
      for (const int value : usage_.graph.nodes[index].operands) {
        if (value < std::ssize(first_use_)) first_use_[value] = index;
      }
    }
    for (size_t index = 0; index < plan.constraints.size(); ++index) {
      if (changes_split(trace, plan, index))
        beginning_.emplace(plan.constraints[index].nodes.begin, index);
    }
  }

  void run(const std::vector<Crossing>& crossings) {
    for (int index = static_cast<int>(usage_.nodes.size()); index-- > 0;) {
      if (usage_.nodes[index].has_gradient) run_node(index);
      undo_constraints(index, false);
      for (size_t crossing = 0; crossing < crossings.size(); ++crossing) {
        if (crossings[crossing].node == index)
          send_back(crossings[crossing].value, trace_.crossings[crossing][1]);
      }
      undo_constraints(index, true);
      for (const int value : usage_.graph.nodes[index].operands) {
        if (value < std::ssize(first_use_) && first_use_[value] == index)
          deliver(trace_.nodes[index], value);
      }
    }
  }

 private:
  void set_gradient(int value, LayoutRef layout) {
    if (!usage_.storage_of(value).is_virtual) {
      if (gradients_[value]) live_ += shards_.bytes(value, *gradients_[value]) * -1;
      if (layout) live_ += shards_.bytes(value, *layout);
    }
    gradients_[value] = std::move(layout);
  }

  void move_gradient(NodeTrace& own, int value, const LayoutRef& to) {
    moves_.add(own.collectives, value, gradients_[value], to, Work::kInputGradient);
    set_gradient(value, to);
  }

  void add_gradient(NodeTrace& own, int value, const LayoutRef& layout) {
    const LayoutRef known = gradients_[value];
    if (!known) {
      set_gradient(value, layout);
      return;
    }
    residuals_.erase(value);
    const LayoutRef sum = summed_over(known->is_split() ? *known : *layout,
                                      both_parts(pending_parts(*known), pending_parts(*layout)));
    moves_.add(own.collectives, value, layout, sum, Work::kInputGradient);
    move_gradient(own, value, sum);
    if (!usage_.storage_of(value).is_virtual)
      own.kernels.push_back(
          {.pass = Work::kInputGradient, .bytes = shards_.bytes(value, *sum) * 3});
  }

  // Brings the results' gradients to where the operator ran, and returns what stays pending.
  Parts take_gradients(const Graph::Node& node, NodeTrace& own, const Parts& working) {
    Parts passing;
    for (size_t result = 0; result < node.results.size(); ++result) {
      const int value = node.results[result];
      if (value < 0 || !gradients_[value]) continue;
      const Parts needed = both_parts(working, reduced_[value]);
      const Parts free = without(pending_parts(*gradients_[value]), needed).value_or(Parts{});
      passing = both_parts(passing, node.signature ? free : Parts{});
      move_gradient(own, value, summed_over(*own.strategy->results[result], passing));
    }
    return passing;
  }

  // A sum that a reader has had to reduce gets its gradient reduced.
  void note_reduced(int value, const Layout& read) {
    const int maker = usage_.values[value].maker;
    if (maker < 0) return;
    const std::vector<int>& results = usage_.graph.nodes[maker].results;
    const Layout& made =
        *trace_.nodes[maker].strategy->results[std::ranges::find(results, value) - results.begin()];
    const Parts parts = without(pending_parts(made), read.used_parts()).value_or(Parts{});
    if (!parts.empty()) reduced_[value] = parts;
  }

  void run_node(int index) {
    const Graph::Node& node = usage_.graph.nodes[index];
    NodeTrace& own = trace_.nodes[index];
    const Strategy& strategy = *own.strategy;
    const Parts working = working_parts(strategy);
    const Parts passing = take_gradients(node, own, working);
    const Amount before = live_;
    // These run above autograd, which thus keeps their operands as they were moved.
    using enum Derivative::Family;
    const Derivative::Family family = usage_.nodes[index].derivative.family;
    const bool keeps_shards =
        family == kAttention || family == kExperts || family == kScan || family == kLoss;
    const bool is_product = usage_.nodes[index].derivative.keeps == Derivative::Keeps::kFactors;
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const int value = node.operands[operand];
      // Autograd has kept the operand as it came, so it moves again. Its sum is remembered.
      if (!keeps_shards && own.arrivals[operand]->is_split() &&
          std::ranges::count(usage_.nodes[index].kept, value)) {
        const LayoutRef& to = strategy.operands[operand];
        moves_.add(own.collectives, value, own.arrivals[operand]->with_pending(to->pending()), to,
                   Work::kInputGradient);
      }
      if (!usage_.values[value].has_gradient) continue;
      if (!keeps_shards) note_reduced(value, *strategy.operands[operand]);
      const bool is_bias =
          node.signature && node.signature->operands[operand].linearity == Linearity::kBias;
      Parts shared = is_bias ? strategy.results[0]->split_parts() : working;
      // A factor's gradient is made from the other factor, which may be pending.
      for (size_t other = 0; !is_bias && is_product && other < node.operands.size(); ++other) {
        if (other != operand &&
            !(node.signature && node.signature->operands[other].linearity == Linearity::kBias))
          shared = both_parts(shared, pending_parts(*strategy.operands[other]));
      }
      if (!gradients_[value] && node.operands.size() == 2 && node.operator_name() == "add" &&
          own.arrivals[operand]->pending().empty() &&
          !own.arrivals[1 - operand]->pending().empty() &&
          node.call.shape(0) == node.call.shape(1) &&
          usage_.values[node.operands[1 - operand]].has_gradient)
        residuals_.insert(value);
      add_gradient(own, value,
                   summed_over(*strategy.operands[operand], both_parts(shared, passing)));
    }
    own.backward_scratch += usage_.nodes[index].derivative.kernel_count == 0 ? before : live_;
    for (const int value : node.results) {
      if (value >= 0) set_gradient(value, nullptr);
    }
  }

  void send_back(int value, TransferTrace& transfer) {
    if (!gradients_[value]) return;
    const LayoutRef sent = gradients_[value]->with_pending({});
    if (!residuals_.contains(value))
      moves_.add(transfer.collectives, value, gradients_[value], sent, Work::kInputGradient);
    set_gradient(value, sent);
    transfer.bytes = shards_.bytes(value, *sent);
  }

  void undo_constraints(int node, bool of_results) {
    for (auto [first, entry] = beginning_.equal_range(node); entry != first;) {
      const size_t index = (--entry)->second;
      const int value = plan_.constraints[index].value;
      if (ends_module(plan_.constraints[index]) != of_results || !gradients_[value]) continue;
      NodeTrace& own = trace_.nodes[of_results ? node - 1 : node];
      move_gradient(own, value, trace_.constrained_from[index]->with_pending({}));
      own.kernels.push_back(
          constraint_kernel(shards_.bytes(value, *gradients_[value]), Work::kInputGradient));
    }
  }

  // What is pending waits for a bucket.
  void deliver(NodeTrace& own, int parameter) {
    if (!gradients_[parameter]) return;
    move_gradient(own, parameter,
                  summed_over(*plan_.parameters[parameter], pending_parts(*gradients_[parameter])));
    trace_.pending_gradients[parameter] = pending_parts(*gradients_[parameter]);
    set_gradient(parameter, nullptr);
  }

  Trace& trace_;
  const Shards& shards_;
  const Usage& usage_;
  const TensorPlan& plan_;
  Moves& moves_;
  std::vector<LayoutRef> gradients_;
  std::vector<int> first_use_;
  std::multimap<int64_t, size_t> beginning_;
  std::map<int, Parts> reduced_;
  // Values whose gradient is the very tensor that a pending branch beside them has had to reduce.
  std::set<int> residuals_;
  Amount live_;
};

}  // namespace

void trace_backward(Trace& trace, const Shards& shards, const TensorPlan& plan, Moves& moves,
                    const TraceSetting& setting) {
  BackwardTrace(trace, shards, plan, moves).run(setting.crossings);
}

}  // namespace shardwright
