#include "shardwright/core/search/strategies.h"

#include <algorithm>
#include <cmath>

#include "shardwright/core/search/elimination.h"
#include "shardwright/core/search/greedy.h"
#include "shardwright/core/search/options.h"

namespace shardwright {
namespace {

struct Solved {
  // By place.
  std::vector<Option> options;
  Price price;
};

class SplitSearcher {
 public:
  explicit SplitSearcher(const SplitSearch& search)
      : search_(search),
        places_(search.places),
        shards_(places_.usage),
        plan_(unsplit_plan(places_.usage.graph, search.pricing.axis.size)),
        moves_(shards_, plan_.mesh, dispatch_network(search.pricing.cluster.network)),
        cut_{plan_.axis()} {
    if (!search.may_split_tokens) cut_.barred = places_.token_classes;
    for (const auto& [value, layout] : search.annotations.parameters) pin(value, layout);
    for (const Constraint& constraint : search.annotations.constraints)
      pin(constraint.value, constraint.layout);
  }

  // Only tokens, and what the pins split, are then left to split.
  void bar_other_features() {
    for (const auto& [place, member] : cut_.pins) {
      const Ties::Product& classes = places_.ties.classes_in(places_.places[place].index);
      cut_.barred.insert(classes.begin(), classes.end());
    }
    for (const auto& [place, member] : cut_.pins) cut_.barred.erase(member);
    for (const int member : places_.token_classes) cut_.barred.erase(member);
  }

  // Gives the whole axis out at once.
  template <typename Solver>
  Solved solve(const Solver& solver) {
    return solve_cut(cut_, solver);
  }

  // One prime factor of the axis at a time, from its major end.
  Solved cut_recursively(double byte_price) {
    AxisCut cut = cut_;
    Solved outcome;
    for (int rest = plan_.axis().size, prime = 2; rest > 1;) {
      if (rest % prime != 0) {
        ++prime;
        continue;
      }
      rest /= prime;
      cut.part = {plan_.axis().axis, prime, rest};
      outcome =
          solve_cut(cut, [&](const Choices& own) { return cut_from_heaviest(own, byte_price); });
      cut.earlier = outcome.options;
    }
    return outcome;
  }

  // Memory gets dearer until the plan fits.
  Solved cut_recursively_within(double byte_limit) {
    // Each try prices all places again, and a model whose blocks all differ has very many.
    const int64_t tries =
        std::clamp<int64_t>(20000 / std::max<int64_t>(std::ssize(places_.places), 1), 2, 9);
    Solved best = cut_recursively(0);
    if (best.price.bytes <= byte_limit) return best;
    double too_low = best.price.seconds / best.price.bytes / 64;
    std::optional<double> enough;
    for (int64_t attempt = 0; attempt < tries; ++attempt) {
      const double byte_price = enough ? std::sqrt(too_low * *enough) : too_low * 4;
      Solved outcome = cut_recursively(byte_price);
      const bool fits = outcome.price.bytes <= byte_limit;
      if (fits) enough = byte_price;
      if (!fits) too_low = byte_price;
      const auto rank_of = [&](const Price& price) {
        return std::pair(std::max(price.bytes, byte_limit), price.seconds);
      };
      if (rank_of(outcome.price) < rank_of(best.price)) best = std::move(outcome);
    }
    return best;
  }

  TensorPlan plan_for(const Solved& outcome) const {
    TensorPlan plan = plan_;
    for (size_t value = 0; value < plan.parameters.size(); ++value)
      plan.parameters[value] = outcome.options[places_.place_of[value]].layout;
    for (auto [base, gate] : places_.gates) {
      const int place = places_.place_of[base];
      const auto first = places_.gates.find(places_.places[place].index);
      if (first == places_.gates.end() || pinned_bases_.contains(base)) continue;
      gate.layout = places_.ties.layout_under(outcome.options[place].scheme, first->second.value);
      if (gate.layout->shape() == places_.usage.graph.values[gate.value].type.shape)
        plan.constraints.push_back(gate);
    }
    const size_t own_count = plan.constraints.size();
    plan = with_annotations(std::move(plan), search_.annotations);
    // Most only say what dispatch does anyway.
    const Trace trace = trace_step(shards_, plan, moves_.network());
    std::vector<Constraint> needed;
    for (size_t index = 0; index < plan.constraints.size(); ++index) {
      if (index >= own_count || changes_split(trace, plan, index))
        needed.push_back(plan.constraints[index]);
    }
    plan.constraints = std::move(needed);
    return plan;
  }

 private:
  template <typename Solver>
  Solved solve_cut(const AxisCut& cut, const Solver& solver) {
    const PricedOptions priced = price_options(places_, cut, search_.pricing, moves_);
    const Picks picks = solver(priced.choices);
    Solved outcome{{}, priced.choices.price_of(picks)};
    for (size_t place = 0; place < picks.size(); ++place)
      outcome.options.push_back(priced.options[place][picks[place]]);
    return outcome;
  }

  // The class whose split comes nearest to the layout, or -1.
  int class_for(int value, const LayoutRef& layout) const {
    const Ties& ties = places_.ties;
    for (size_t dim = 0; dim < layout->dims().size(); ++dim) {
      const Ties::Product& members = ties.dims_of(value)[dim];
      if (!is_split(layout->dims()[dim]) || members.empty()) continue;
      const auto exact = std::ranges::find_if(members, [&](int member) {
        return ties.layout_under(with_split(places_, {}, member, plan_.axis()), value) == layout;
      });
      return exact == members.end() ? members[0] : *exact;
    }
    return -1;
  }

  void pin(int value, const LayoutRef& layout) {
    if (!places_.ties.has_classes(value)) return;
    const int base = places_.base_of[value];
    const int place = places_.place_of[base];
    pinned_bases_.insert(base);
    // A later block has classes of its own, in the same order as the first's.
    const Ties::Product& own = places_.ties.classes_in(base);
    const Ties::Product& first = places_.ties.classes_in(places_.places[place].index);
    const int member = class_for(value, layout);
    const auto dims_in_order = [&](int tensor) {
      Ties::Product all;
      for (const Ties::Product& dim : places_.ties.dims_of(tensor))
        all.insert(all.end(), dim.begin(), dim.end());
      return all;
    };
    if (own.size() != first.size()) return;
    const Ties::Product ordered = dims_in_order(base);
    const auto position = std::ranges::find(ordered, member) - ordered.begin();
    cut_.pins.try_emplace(place,
                          member < 0 ? -1 : dims_in_order(places_.places[place].index)[position]);
  }

  const SplitSearch& search_;
  const Places& places_;
  Shards shards_;
  TensorPlan plan_;
  Moves moves_;
  AxisCut cut_;
  std::set<int> pinned_bases_;
};

}  // namespace

TensorPlan with_annotations(TensorPlan plan, const Annotations& annotations) {
  for (const auto& [value, layout] : annotations.parameters) plan.parameters[value] = layout;
  std::ranges::copy(annotations.constraints, std::back_inserter(plan.constraints));
  return plan;
}

TensorPlan search_splits(const SplitSearch& search, Method method, double byte_limit) {
  // A limit that is another plan's memory must not be missed by rounding.
  byte_limit *= 1 + 1e-9;
  SplitSearcher searcher(search);
  if (method == Method::kPropagation) return searcher.plan_for(searcher.solve(spread_pins));
  if (method == Method::kRecursive && search.pricing.axis.size > 1)
    return searcher.plan_for(searcher.cut_recursively_within(byte_limit));
  return searcher.plan_for(searcher.solve(
      [&](const Choices& choices) { return fastest_picks_within(choices, byte_limit); }));
}

TensorPlan with_split_activations(const Places& places, const TensorPlan& plan,
                                  Annotations pinned) {
  for (int value = 0; value < std::ssize(plan.parameters); ++value)
    pinned.parameters[value] = plan.parameters[value];
  // Halving the activations is worth half of the time.
  const auto solver = [](const Choices& choices) {
    const Picks start = spread_pins(choices);
    Price total;
    for (size_t node = 0; node < start.size(); ++node) {
      const Price& price = choices.nodes[node].options[start[node]];
      total = total + Price{price.seconds, choices.nodes[node].is_pinned ? 0 : price.bytes};
    }
    total.seconds = std::min(choices.price_of(start).seconds, 100 * total.seconds);
    return cheapest_picks(choices, total.seconds / std::max(total.bytes, 1.0));
  };
  // What sequence parallel is does not depend on the cluster. Here only bytes count, and a link
  // is a fifth as fast as memory.
  const Cluster plain{{.fp32_flops_per_second = 1e30,
                       .bf16_flops_per_second = 1e30,
                       .product_bytes_per_second = 1,
                       .memory_bytes_per_second = 1},
                      {{{.link = {0, 0.2}}}}};
  const int size = plan.axis().size;
  const Pricing pricing{plain, {size, 1, size}, places.usage.row_count, 1e6};
  const SplitSearch own{places, pricing, pinned};
  SplitSearcher searcher(own);
  searcher.bar_other_features();
  return searcher.plan_for(searcher.solve(solver));
}

}  // namespace shardwright
