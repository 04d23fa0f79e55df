#include "shardwright/core/planner/model.h"

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// A tensor that is moved is a copy, so a write to either would not reach the other. Only what a
// module has just made has no other holder.
void expect_no_write(const Usage& usage, const Constraint& constraint) {
  const Usage::Value& storage = usage.storage_of(constraint.value);
  const bool is_module = constraint.call >= 0;
  const bool is_fresh = is_module && constraint.is_output &&
                        storage.maker >= usage.calls[constraint.call].nodes.begin;
  if (storage.last_write < constraint.nodes.begin || is_fresh) return;
  fail("cannot set the layout of a tensor at ",
       is_module ? "'" + usage.calls[constraint.call].path + "'" : "an annotated function", ": ",
       usage.graph.nodes[storage.last_write].name,
       " writes to it in place. Use that operator's out-of-place form.");
}

}  // namespace

PlannedModel::PlannedModel(Graph graph, ModuleCalls calls, std::map<int, Annotations> annotations,
                           const Software& software)
    : usage_(find_usage(std::move(graph), std::move(calls), software)),
      annotations_(std::move(annotations)) {
  for (const auto& [tp, own] : annotations_) {
    for (const Constraint& constraint : own.constraints) expect_no_write(usage_, constraint);
  }
}

const Ties& PlannedModel::ties() { return ties_ ? *ties_ : ties_.emplace(usage_.graph); }

const Places& PlannedModel::places() {
  return places_ ? *places_ : places_.emplace(usage_, ties());
}

PlannedModel::SplitRef PlannedModel::traced(std::string name, TensorPlan plan,
                                            const Network& network) const {
  Trace trace = trace_step(Shards(usage_), plan, dispatch_network(network));
  return std::make_shared<const TensorSplit>(
      TensorSplit{std::move(name), std::move(plan), std::move(trace)});
}

template <typename Maker>
PlannedModel::SplitRef PlannedModel::known_split(const char* name, int tp, const Network& network,
                                                 const Maker& make_plan) {
  SplitRef& known = splits_[{name, tp, network.has_all_to_all}];
  if (!known) known = traced(tp == 1 ? "" : name, make_plan(), network);
  return known;
}

PlannedModel::SplitRef PlannedModel::annotated(int tp, const Network& network) {
  return known_split("as given", tp, network, [&] {
    return with_annotations(unsplit_plan(usage_.graph, tp), annotations_for(tp));
  });
}

PlannedModel::SplitRef PlannedModel::megatron(int tp, const Network& network) {
  if (tp == 1) return annotated(tp, network);
  return known_split("Megatron", tp, network, [&] {
    TensorPlan plan = unsplit_plan(usage_.graph, tp);
    const ParameterSplitter& splitter = splitter_ ? *splitter_ : splitter_.emplace(ties());
    const ParameterSplitter::Split split = splitter.split(plan.axis());
    for (const auto& [value, layout] : split.layouts) plan.parameters[value] = layout;
    for (const auto& [weight, product] : split.gathered) {
      const auto gate = places().gates.find(places().base_of[product]);
      if (gate == places().gates.end() || annotations_for(tp).parameters.contains(weight)) continue;
      Constraint& whole = plan.constraints.emplace_back(gate->second);
      whole.layout = Layout::replicated(usage_.graph.values[whole.value].type.shape);
    }
    return with_annotations(std::move(plan), annotations_for(tp));
  });
}

PlannedModel::SplitRef PlannedModel::sequence_parallel(int tp, const Network& network) {
  return known_split("sequence parallel", tp, network, [&] {
    return with_split_activations(places(), megatron(tp, network)->plan, annotations_for(tp));
  });
}

PlannedModel::ModulesRef PlannedModel::modules_named(const std::set<std::string>& paths,
                                                     bool is_cut) {
  ModulesRef& known = modules_[{paths, is_cut}];
  if (!known) known = std::make_shared<const StageModules>(usage_, paths, is_cut);
  return known;
}

PlannedModel::ModulesRef PlannedModel::modules_for(int stage_count,
                                                   const std::vector<std::string>& cuts,
                                                   const Cluster& cluster) {
  if (node_seconds_.empty()) {
    const Pricing pricing{cluster, {}, usage_.row_count};
    for (const NodeTrace& node : annotated(1, cluster.network)->trace.nodes)
      node_seconds_.push_back(pricing.seconds_of(node.kernels));
  }
  ModulesRef& known = chosen_modules_[{stage_count, cuts}];
  if (!known) {
    known = modules_named(
        choose_stage_modules(usage_.graph, usage_.calls, node_seconds_, stage_count, cuts),
        stage_count > 1);
  }
  return known;
}

}  // namespace shardwright
