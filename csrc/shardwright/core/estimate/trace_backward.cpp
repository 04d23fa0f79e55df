// A gradient lies as its value does, and is pending wherever ranks did different work with copies
// of that value. It stays pending until it meets an operator that is split over the same ranks.

#include <algorithm>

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

  void run() {
    for (int index = static_cast<int>(usage_.nodes.size()); index-- > 0;) {
      if (usage_.nodes[index].has_gradient) run_node(index);
      for (auto [first, entry] = beginning_.equal_range(index); entry != first;)
        undo_constraint(trace_.nodes[index], (--entry)->second);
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
      const Parts free = without(pending_parts(*gradients_[value]), working).value_or(Parts{});
      passing = both_parts(passing, node.signature ? free : Parts{});
      move_gradient(own, value, summed_over(*own.strategy->results[result], passing));
    }
    return passing;
  }

  void run_node(int index) {
    const Graph::Node& node = usage_.graph.nodes[index];
    NodeTrace& own = trace_.nodes[index];
    const Strategy& strategy = *own.strategy;
    const Parts working = working_parts(strategy);
    const Parts passing = take_gradients(node, own, working);
    const Amount before = live_;
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      const int value = node.operands[operand];
      // Autograd has kept the operand as it came, so it moves again.
      if (own.arrivals[operand]->is_split() &&
          std::ranges::count(usage_.nodes[index].kept, value)) {
        moves_.add(own.collectives, value, own.arrivals[operand], strategy.operands[operand],
                   Work::kInputGradient);
      }
      if (!usage_.values[value].has_gradient) continue;
      const bool is_bias =
          node.signature && node.signature->operands[operand].linearity == Linearity::kBias;
      const Parts& shared = is_bias ? strategy.results[0]->split_parts() : working;
      add_gradient(own, value,
                   summed_over(*strategy.operands[operand], both_parts(shared, passing)));
    }
    own.backward_scratch += usage_.nodes[index].derivative.kernel_count == 0 ? before : live_;
    for (const int value : node.results) {
      if (value >= 0) set_gradient(value, nullptr);
    }
  }

  void undo_constraint(NodeTrace& own, size_t constraint) {
    const int value = plan_.constraints[constraint].value;
    if (!gradients_[value]) return;
    move_gradient(own, value, trace_.constrained_from[constraint]->with_pending({}));
    own.kernels.push_back(
        constraint_kernel(shards_.bytes(value, *gradients_[value]), Work::kInputGradient));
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
  Amount live_;
};

}  // namespace

void trace_backward(Trace& trace, const Shards& shards, const TensorPlan& plan, Moves& moves) {
  BackwardTrace(trace, shards, plan, moves).run();
}

}  // namespace shardwright
