#include "shardwright/core/search/options.h"

#include <algorithm>

namespace shardwright {
namespace {

class OptionLister {
 public:
  OptionLister(const Places& places, const AxisCut& cut, const Moves& moves)
      : places_(places), ties_(places.ties), usage_(places.usage), cut_(cut), moves_(moves) {}

  std::vector<Option> list(int place) const {
    const Places::Place& own = places_.places[place];
    const Option earlier = cut_.earlier.empty() ? Option{} : cut_.earlier[place];
    if (own.is_operator) return of_operator(usage_.graph.nodes[own.index], earlier);
    std::vector<Scheme> schemes = schemes_for({own.index}, earlier.scheme);
    if (const auto pin = cut_.pins.find(place); pin != cut_.pins.end()) {
      schemes = {pin->second < 0 ? earlier.scheme
                                 : with_split(places_, earlier.scheme, pin->second, cut_.part)};
    }
    return of_tensor(own.index, schemes, earlier.parts);
  }

 private:
  std::vector<Scheme> schemes_for(const std::vector<int>& values, const Scheme& earlier) const {
    std::set<int> members;
    for (const int value : values)
      members.insert(ties_.classes_in(value).begin(), ties_.classes_in(value).end());
    std::vector<Scheme> schemes{earlier};
    for (const int member : members) {
      if (places_.batch_classes.contains(member) || cut_.barred.contains(member)) continue;
      Scheme scheme = with_split(places_, earlier, member, cut_.part);
      if (std::ranges::none_of(values, [&](int value) { return splits_twice(scheme, value); }))
        schemes.push_back(std::move(scheme));
    }
    return schemes;
  }

  bool splits_twice(const Scheme& scheme, int value) const {
    return value >= 0 && std::ranges::any_of(scheme, [&](const auto& entry) {
             return std::ranges::count(ties_.classes_in(value), entry.first) > 1;
           });
  }

  std::vector<Option> of_tensor(int value, const std::vector<Scheme>& schemes,
                                const Parts& pending) const {
    std::vector<Option> options;
    for (const Scheme& scheme : schemes) {
      const LayoutRef layout = ties_.layout_under(scheme, value);
      if (std::ranges::count(options, layout, &Option::layout) > 0) continue;
      options.push_back({scheme, layout, pending});
      const Parts rest = without({cut_.part}, layout->split_parts()).value_or(Parts{});
      if (!rest.empty() && usage_.values[value].has_gradient)
        options.push_back({scheme, layout, both_parts(pending, rest)});
    }
    return options;
  }

  // A scheme is an option if dispatch, given operands that are split so, moves none of them.
  std::optional<Option> option_under(const Graph::Node& node, const Scheme& scheme) const {
    if (std::ranges::any_of(node.results, [&](int value) { return splits_twice(scheme, value); }))
      return std::nullopt;
    std::vector<LayoutRef> layouts;
    layouts.reserve(node.operands.size());
    for (const int value : node.operands) layouts.push_back(ties_.layout_under(scheme, value));
    Strategy strategy = strategy_for(usage_.graph, node, layouts, moves_);
    Parts working = working_parts(strategy);
    const auto is_split = [](const auto& entry) { return !entry.second.empty(); };
    if (strategy.seconds > 0 || (working.empty() && std::ranges::any_of(scheme, is_split)))
      return std::nullopt;
    // What an `expand` adds is sliced for free by whichever operator wants it split.
    for (size_t index = 0; index < node.results.size(); ++index) {
      if (node.results[index] < 0) continue;
      const Parts split = ties_.layout_under(scheme, node.results[index])->split_parts();
      const auto sums_over_it = [&](const Pending& pending) {
        return overlap(pending.parts, split);
      };
      if (std::ranges::any_of(strategy.results[index]->pending(), sums_over_it))
        return std::nullopt;
      working = both_parts(working, split);
    }
    return Option{scheme, nullptr, working, std::make_shared<const Strategy>(std::move(strategy))};
  }

  std::vector<Option> of_operator(const Graph::Node& node, const Option& earlier) const {
    std::vector<Option> options;
    for (const Scheme& scheme : schemes_for(node.operands, earlier.scheme)) {
      std::optional<Option> option = option_under(node, scheme);
      const auto is_same = [&](const Option& other) {
        return other.strategy->operands == option->strategy->operands &&
               other.parts == option->parts;
      };
      if (option && std::ranges::none_of(options, is_same)) options.push_back(std::move(*option));
    }
    // The new splits of an `expand` appear only in its result.
    for (const Scheme& scheme : schemes_for_repeats(node, earlier.scheme)) {
      if (auto option = option_under(node, scheme)) options.push_back(std::move(*option));
    }
    for (size_t index = 0, count = options.size(); index < count; ++index) {
      options[index].passing = earlier.passing;
      const Parts rest = without({cut_.part}, options[index].parts).value_or(Parts{});
      if (options[index].parts.empty() || rest.empty()) continue;
      options.push_back(options[index]);
      options.back().passing = both_parts(earlier.passing, rest);
    }
    return options;
  }

  std::vector<Scheme> schemes_for_repeats(const Graph::Node& node, const Scheme& earlier) const {
    std::vector<Scheme> schemes;
    if (earlier.empty() || node.operator_name() != "expand") return schemes;
    for (const int member : ties_.classes_in(node.results[0])) {
      if (!ties_.contains(node.operands[0], member) && !places_.batch_classes.contains(member))
        schemes.push_back(with_split(places_, earlier, member, cut_.part));
    }
    return schemes;
  }

  const Places& places_;
  const Ties& ties_;
  const Usage& usage_;
  const AxisCut& cut_;
  const Moves& moves_;
};

class OptionPricer {
 public:
  OptionPricer(const Places& places, const AxisCut& cut, const Pricing& pricing, Moves& moves)
      : places_(places),
        usage_(places.usage),
        cut_(cut),
        pricing_(pricing),
        moves_(moves),
        shards_(usage_) {}

  PricedOptions run() && {
    const OptionLister lister(places_, cut_, moves_);
    for (int place = 0; place < std::ssize(places_.places); ++place) {
      const Places::Place& own = places_.places[place];
      Choices::Node& node = priced_.choices.nodes.emplace_back(
          Choices::Node{{}, own.is_operator, cut_.pins.contains(place)});
      for (const Option& option : priced_.options.emplace_back(lister.list(place))) {
        const Price price =
            own.is_operator ? operator_price(own.index, option) : tensor_price(own.index, option);
        if (!own.is_operator)
          node.shard_counts.push_back(position_count(option.layout->split_parts()));
        node.options.push_back({price.seconds * own.count, price.bytes * own.count});
      }
      penalty_ += kPenaltyInSteps * node.options[0].seconds;
    }
    for (const Places::Link& link : places_.links) add_edge(link);
    return std::move(priced_);
  }

 private:
  // For a move that nothing would carry out. It is finite, so that there is always a solution.
  static constexpr double kPenaltyInSteps = 1000;

  double move_seconds(int value, const LayoutRef& from, const LayoutRef& to) {
    std::vector<Collective> collectives;
    moves_.add(collectives, value, from, to, Work::kForward);
    return pricing_.seconds_of(collectives);
  }

  Price operator_price(int index, const Option& option) const {
    const Graph::Node& node = usage_.graph.nodes[index];
    const Strategy& strategy = *option.strategy;
    std::vector<LayoutRef> results = strategy.results;
    for (size_t result = 0; result < results.size(); ++result) {
      if (node.results[result] < 0) results[result] = nullptr;
    }
    Price price{pricing_.seconds_of(kernels_of(shards_, index, strategy.operands, results))};
    if (const auto collective = own_collective(shards_, index, strategy))
      price.seconds += pricing_.seconds_of({*collective});
    if (usage_.nodes[index].derivative.family == Derivative::Family::kLoss)
      price.bytes = kept_bytes(node.operands[0], *strategy.operands[0]);
    return price;
  }

  double kept_bytes(int value, const Layout& layout) const {
    return shards_.bytes(value, layout).at(pricing_.rows) * pricing_.kept_per_byte;
  }

  Price tensor_price(int value, const Option& option) {
    if (usage_.graph.values[value].is_parameter)
      return pricing_.parameter_price(usage_.graph.values[value], *option.layout, option.parts);
    Price price;
    const Usage::Value& own = usage_.values[value];
    if (own.storage == value && own.keeper >= 0 && !own.is_virtual)
      price.bytes = kept_bytes(value, *option.layout);
    if (places_.outputs.contains(value))
      price.seconds =
          move_seconds(value, option.layout, Layout::replicated(option.layout->shape()));
    return price;
  }

  // The operand whose split dispatch follows: a matrix of weights, or else the largest.
  int leader_of(const Graph::Node& node, const Strategy& strategy) const {
    std::tuple<bool, int64_t, int> best{false, -1, 0};
    for (int operand = 0; operand < std::ssize(node.operands); ++operand) {
      const int value = node.operands[operand];
      const Shape& shape = strategy.operands[operand]->shape();
      if (!places_.ties.has_classes(value) || !strategy.operands[operand]->is_split()) continue;
      best = std::max(best, {usage_.values[value].is_weight && shape.size() > 1,
                             element_count(shape), -operand});
    }
    return -std::get<2>(best);
  }

  // The gradient of a slice stays split, and would lead the operators before it astray. A product
  // with a split weight gives it back as its own operand was.
  bool may_slice(const Graph::Node& node, const Strategy& strategy, int operand) const {
    const int leader = leader_of(node, strategy);
    const Usage::Value& own = usage_.values[node.operands[operand]];
    return leader != operand &&
           (own.is_weight || !own.has_gradient || usage_.values[node.operands[leader]].is_weight);
  }

  // How an operator meets a tensor under one of its options.
  struct Side {
    LayoutRef layout;
    LayoutRef gradient;
    // Whether the operator may take a slice of it.
    bool may_slice = false;
  };

  Side side_of(const Places::Link& link, const Graph::Node& node, int base,
               const Option& option) const {
    const LayoutRef layout = places_.ties.layout_under(option.scheme, base);
    const Strategy& strategy = *option.strategy;
    if (link.is_result)
      return {layout->with_pending(strategy.results[link.index]->pending()),
              summed_over(*layout, option.passing)};
    const bool is_bias =
        node.signature && node.signature->operands[link.index].linearity == Linearity::kBias;
    return {
        layout,
        summed_over(*layout, both_parts(is_bias ? strategy.results[0]->split_parts() : option.parts,
                                        option.passing)),
        may_slice(node, strategy, link.index)};
  }

  double making_seconds(const Places::Link& link, int value, const Side& side, const Option& held) {
    double seconds = move_seconds(value, side.layout, held.layout);
    if (usage_.values[value].has_gradient)
      seconds += move_seconds(value, summed_over(*held.layout, held.parts), side.gradient);
    if (side.layout->dims() == held.layout->dims()) return seconds;
    if (!places_.gates.contains(value) && !cut_.pins.contains(link.tensor)) return penalty_;
    return seconds + pricing_.seconds_of(std::vector{
                         constraint_kernel(shards_.bytes(value, *held.layout), Work::kForward),
                         constraint_kernel(shards_.bytes(value, *side.layout), Work::kForward)});
  }

  double reading_seconds(int value, const Side& side, const Option& held, bool could_follow) {
    double seconds = move_seconds(value, held.layout, side.layout);
    // Dispatch gathers an operand only if it must, and slices one only to match another.
    if (held.layout != side.layout &&
        (seconds > 0 ? could_follow || side.layout->is_split() : !side.may_slice)) {
      return penalty_;
    }
    if (usage_.storage_of(value).keeper >= 0) seconds *= 2;
    if (usage_.values[value].has_gradient)
      seconds += move_seconds(value, side.gradient, summed_over(*held.layout, held.parts));
    return seconds;
  }

  void add_edge(const Places::Link& link) {
    const int value = places_.places[link.tensor].index;
    const Graph::Node& node = usage_.graph.nodes[places_.places[link.operation].index];
    // The first block's own operand, which for its input is not the place's value.
    const int base = places_.base_of[(link.is_result ? node.results : node.operands)[link.index]];
    if (usage_.graph.values[base].type.shape != usage_.graph.values[value].type.shape) return;
    std::vector<Side> sides;
    for (const Option& option : priced_.options[link.operation])
      sides.push_back(side_of(link, node, base, option));
    Choices::Edge edge{link.tensor, link.operation};
    for (const Option& held : priced_.options[link.tensor]) {
      const bool could_follow = std::ranges::count(sides, held.layout, &Side::layout) > 0;
      for (const Side& side : sides) {
        edge.seconds.push_back(link.count *
                               (link.is_result ? making_seconds(link, value, side, held)
                                               : reading_seconds(value, side, held, could_follow)));
      }
    }
    priced_.choices.edges.push_back(std::move(edge));
  }

  const Places& places_;
  const Usage& usage_;
  const AxisCut& cut_;
  const Pricing& pricing_;
  Moves& moves_;
  Shards shards_;
  PricedOptions priced_;
  double penalty_ = 0;
};

}  // namespace

Scheme with_split(const Places& places, Scheme scheme, int member, const AxisPart& part) {
  Parts free{part};
  std::set<int> seen;
  while (!free.empty() && seen.insert(member).second) {
    Parts& parts = scheme[member];
    const int64_t left = (places.ties.extent(member) - 1) / position_count(parts) + 1;
    const int count = position_count(free);
    const auto halves =
        count % left == 0 ? cut_parts(free, count / static_cast<int>(left)) : std::nullopt;
    const auto [taken, rest] = halves.value_or(std::pair(free, Parts{}));
    parts.insert(parts.end(), taken.begin(), taken.end());
    parts = simplified(parts);
    free = simplified(rest);
    const auto successor = places.successors.find(member);
    if (successor != places.successors.end()) member = successor->second;
  }
  return scheme;
}

PricedOptions price_options(const Places& places, const AxisCut& cut, const Pricing& pricing,
                            Moves& moves) {
  return OptionPricer(places, cut, pricing, moves).run();
}

}  // namespace shardwright
