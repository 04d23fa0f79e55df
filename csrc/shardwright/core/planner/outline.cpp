#include "shardwright/core/planner/outline.h"

#include <algorithm>

#include "shardwright/core/sharding/flat.h"

namespace shardwright {
namespace {

using UnitsBySite = std::map<std::string, std::set<int>>;

// Returns the indices of the calls that a stage makes, but for the model's own.
Range calls_in_stage(const Usage& usage, const Estimate& estimate, size_t stage) {
  const std::vector<int>& calls = estimate.modules->flow.module_calls();
  const Range segments = estimate.staging.stages[stage].segments;
  return {segments.begin == 0 ? 1 : calls[segments.begin],
          segments.end < std::ssize(calls) ? calls[segments.end] : std::ssize(usage.calls)};
}

// A site's new parameters share a buffer if they have the same type and are split over the same
// ranks. Frozen ones have their own, which needs no gradient.
UnitsBySite add_units(PlaceOutline& outline, const Usage& usage, const Candidate& candidate,
                      const Holdings& holdings, const std::set<std::string>& foreign_sites) {
  UnitsBySite by_site;
  std::map<int, int> unit_of;
  for (const auto& [path, parameters] : holdings.sites) {
    if (foreign_sites.contains(path)) continue;
    std::map<std::tuple<NumberKind, int, bool, bool, bool>, int> alike;
    for (const int parameter : parameters) {
      if (!outline.parameters.contains(parameter)) continue;
      if (!unit_of.contains(parameter)) {
        const Graph::Value& value = usage.graph.values[parameter];
        const auto [entry, is_new] = alike.try_emplace(
            {value.type.kind, value.type.element_size, value.is_trained,
             can_be_cut(value.type.shape),
             usage.values[parameter].is_expert && candidate.arrangement.degrees.ep > 1},
            outline.units.size());
        if (is_new) {
          outline.units.emplace_back();
          outline.step.units.push_back(warm_policy(candidate.zero_stage, value.is_trained));
        }
        outline.units[unit_of[parameter] = entry->second].push_back(parameter);
      }
      by_site[path].insert(unit_of[parameter]);
    }
  }
  return by_site;
}

StagePath path_through(const Usage& usage, Range calls, const UnitsBySite& by_site) {
  std::vector<int> sites;
  if (by_site.contains("")) sites.push_back(0);
  for (auto call = static_cast<int>(calls.begin); call < calls.end; ++call) {
    if (by_site.contains(usage.calls[call].path)) sites.push_back(call);
  }
  const auto units_in_use = [&](int call) {
    std::set<int> units;
    for (; call >= 0; call = usage.calls[call].parent) {
      if (const auto site = by_site.find(usage.calls[call].path); site != by_site.end())
        units.insert(site->second.begin(), site->second.end());
    }
    return UnitList(units.begin(), units.end());
  };
  const auto enter = [&](std::vector<UnitList>& entries, int call) {
    UnitList units = units_in_use(call);
    if (entries.empty() || entries.back() != units) entries.push_back(std::move(units));
  };
  StagePath path{.kept = units_in_use(0)};
  for (const int call : sites) enter(path.forward, call);
  std::ranges::stable_sort(sites, std::greater(),
                           [&](int call) { return usage.calls[call].nodes.end; });
  for (const int call : sites) {
    const Range nodes = usage.calls[call].nodes;
    if (std::any_of(usage.nodes.begin() + nodes.begin, usage.nodes.begin() + nodes.end,
                    [](const Usage::Node& node) { return node.has_gradient; }))
      enter(path.backward, call);
  }
  return path;
}

}  // namespace

PlaceOutline outline_of(const Usage& usage, const Estimate& estimate, const Holdings& holdings,
                        int place) {
  PlaceOutline outline;
  std::set<int> foreign_parameters;
  std::set<int> copies;
  std::set<std::string> foreign_sites;
  const Flow& flow = estimate.modules->flow;
  for (size_t stage = 0; stage < estimate.rank_of_stage.size(); ++stage) {
    const bool is_own = estimate.rank_of_stage[stage] == place;
    const std::set<int>& held = holdings.by_stage.at(stage);
    for (const int parameter : held) {
      if (is_own && foreign_parameters.contains(parameter) &&
          !outline.parameters.contains(parameter))
        copies.insert(parameter);
    }
    (is_own ? outline.parameters : foreign_parameters).insert(held.begin(), held.end());
    const Range segments = estimate.staging.stages[stage].segments;
    for (auto index = static_cast<int>(segments.begin); !is_own && index < segments.end; ++index)
      foreign_sites.insert(flow.stage_module(index).path);
  }
  outline.step.sends_tied_weights = outline.step.sums_tied_gradients = std::ranges::any_of(
      outline.parameters, [&](int parameter) { return foreign_parameters.contains(parameter); });
  const UnitsBySite by_site =
      add_units(outline, usage, estimate.candidate, holdings, foreign_sites);
  // The copy of a tied weight is written in every step, even if it is frozen.
  for (size_t unit = 0; unit < outline.units.size(); ++unit) {
    for (const int parameter : outline.units[unit])
      outline.step.units[unit].has_changed |= copies.contains(parameter);
  }
  for (int stage = 0; !by_site.empty() && stage < std::ssize(estimate.rank_of_stage); ++stage) {
    if (estimate.rank_of_stage[stage] != place) continue;
    outline.step.paths[stage] =
        path_through(usage, calls_in_stage(usage, estimate, stage), by_site);
  }
  return outline;
}

}  // namespace shardwright
