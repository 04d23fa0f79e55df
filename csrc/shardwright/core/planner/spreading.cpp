#include "shardwright/core/planner/spreading.h"

#include <algorithm>

#include "shardwright/core/sharding/expert_rounds.h"

namespace shardwright {
namespace {

// For each step of a ring in each round: two tiles, and merging each.
constexpr double kOperatorsPerStep = 24;
constexpr double kOperatorsPerMessage = 6;

Shape bounds_of_tokens(int64_t length, const Arrangement& arrangement) {
  return split_further({whole_factor(length)}, arrangement.context().parts())[0].bounds;
}

// Joins messages of one size, since the search prices each entry.
void add_messages(std::vector<Traffic>& all, const Traffic& traffic) {
  for (Traffic& known : all) {
    if (known.among != traffic.among || known.pass != traffic.pass || known.bytes != traffic.bytes)
      continue;
    known.count += traffic.count;
    known.bare_count += traffic.bare_count;
    return;
  }
  all.push_back(traffic);
}

Shape tokens_by_place(const Shape& bounds, const ContextSplit& split, bool is_zigzag) {
  Shape tokens(split.ring_size());
  for (int other = 0; !is_zigzag && other < split.size; ++other)
    tokens[other / split.head_ways] += bounds[other + 1] - bounds[other];
  for (int place = 0; is_zigzag && place < split.ring_size(); ++place) {
    for (const Range run : zigzag_runs(bounds.back(), split.ring_size(), place))
      tokens[place] += run.size();
  }
  return tokens;
}

}  // namespace

Effort& Effort::operator+=(const Effort& other) {
  operator_count += other.operator_count;
  device_seconds += other.device_seconds;
  network_seconds += other.network_seconds;
  collective_count += other.collective_count;
  context_seconds += other.context_seconds;
  expert_seconds += other.expert_seconds;
  return *this;
}

Spreading::Spreading(const Usage& usage, const Trace& trace, const Arrangement& arrangement,
                     const Cluster& cluster, std::optional<Coordinate> coordinate)
    : usage_(usage),
      trace_(trace),
      arrangement_(arrangement),
      cluster_(cluster),
      shards_(usage, coordinate),
      context_traffic_(arrangement.context(),
                       coordinate
                           ? std::optional(position_in(arrangement.context().parts(), *coordinate))
                           : std::nullopt) {
  if (arrangement.degrees.cp == 1) return;
  for (int node = 0; token_bounds_.empty() && node < std::ssize(usage.nodes); ++node) {
    const Graph::Node& own = usage.graph.nodes[node];
    if (lookup_ < 0 && usage.nodes[node].derivative.family == Derivative::Family::kLookup &&
        usage.graph.values[usage.values[own.operands[1]].storage].is_batch)
      lookup_ = node;
    if (attends_in_context(node))
      token_bounds_ = bounds_of_tokens(own.call.shape(0)[2], arrangement);
    if (const std::optional<int64_t> dim = exchanged_dim(own))
      token_bounds_ = bounds_of_tokens(own.call.shape(0)[*dim], arrangement);
  }
}

double Spreading::share_of_tokens(const std::optional<Coordinate>& coordinate) const {
  if (!coordinate || token_bounds_.empty()) return 1.0 / arrangement_.degrees.cp;
  const int position = position_in(arrangement_.context().parts(), *coordinate);
  return static_cast<double>(token_bounds_[position + 1] - token_bounds_[position]) /
         static_cast<double>(token_bounds_.back());
}

Parts Spreading::parts_of(const Traffic& traffic) const {
  if (!traffic.parts.empty()) return traffic.parts;
  const Traffic::Among among = traffic.among;
  if (among == Traffic::Among::kExperts) return arrangement_.degrees.expert_parts();
  const ContextSplit context = arrangement_.context();
  return among == Traffic::Among::kRing ? context.ring_parts() : context.parts();
}

bool Spreading::routes_tokens(int node) const {
  return arrangement_.degrees.ep > 1 &&
         usage_.nodes[node].derivative.family == Derivative::Family::kExperts;
}

bool Spreading::exchanges_tokens(int node) const {
  return arrangement_.degrees.cp > 1 && exchanged_dim(usage_.graph.nodes[node]);
}

// Other attention kernels are given whole rows, between the marks of an exchange.
bool Spreading::attends_in_context(int node) const {
  return arrangement_.degrees.cp > 1 &&
         usage_.graph.nodes[node].operator_name() == "scaled_dot_product_attention" &&
         usage_.graph.nodes[node].call.dim_count(0) == 4;
}

double Spreading::own_share(int node) const {
  if (!routes_tokens(node)) return 1;
  const std::optional<Coordinate>& coordinate = shards_.coordinate();
  if (!coordinate) return arrangement_.share_of_experts(usage_.expert_count);
  const int64_t count = usage_.graph.nodes[node].call.shape(3)[0];
  const DimLayout experts =
      split_further({whole_factor(count)}, arrangement_.degrees.expert_parts());
  return static_cast<double>(local_extent(experts, *coordinate)) / static_cast<double>(count);
}

// Hugging Face's models repeat their KV heads beside a dense mask. Under cp they get no such mask.
int64_t Spreading::key_heads_at(int node) const {
  const Graph::Node& own = usage_.graph.nodes[node];
  int maker = own.operands.size() > 3 ? usage_.values[own.operands[1]].maker : -1;
  while (maker >= 0) {
    const Graph::Node& earlier = usage_.graph.nodes[maker];
    const std::string_view name = earlier.operator_name();
    if (name == "expand" && earlier.call.dim_count(0) == 5)
      return shards_.shape(*trace_.nodes[maker].arrivals[0])[1];
    const bool copies =
        name == "clone" || usage_.nodes[maker].derivative.family == Derivative::Family::kView;
    maker = copies ? usage_.values[earlier.operands[0]].maker : -1;
  }
  return shards_.shape(*trace_.nodes[node].strategy->operands[1])[1];
}

Spreading::Attention Spreading::attention_at(int node, double rows) const {
  const Graph::Node& own = usage_.graph.nodes[node];
  const Shape query = shards_.shape(*trace_.nodes[node].strategy->operands[0]);
  const std::optional<int64_t> reach = narrow_window_of(usage_, node);
  const ContextSplit split =
      reach ? ContextSplit{arrangement_.degrees.cp, 1} : arrangement_.context();
  const int64_t key_heads = std::min(key_heads_at(node), query[1]);
  Attention attention{rounds_of_heads(query[1], key_heads, split)};
  if (reach) {
    attention.rounds = {{Heads{{0, query[1]}, {0, key_heads}}}};
    attention.edge = context_traffic_.edge_tokens(own.call.shape(0)[2], *reach);
  }
  const auto queries_of = [&](int way) {
    int64_t count = 0;
    for (const std::vector<Heads>& round : attention.rounds) count += round[way].query.size();
    return static_cast<double>(count);
  };
  for (int way = 0; way < split.head_ways; ++way) {
    if (queries_of(way) >= queries_of(attention.position)) attention.position = way;
  }
  if (const std::optional<Coordinate>& coordinate = shards_.coordinate())
    attention.position = position_in(split.parts(), *coordinate);
  const auto bytes_of = [&](int operand) {
    const int64_t bytes =
        query[0] * own.call.shape(operand).back() * own.call.operands[0].element_size;
    return shards_.scaled(own.operands[0], static_cast<double>(bytes)).at(rows);
  };
  attention.query_bytes = bytes_of(0);
  attention.key_bytes = bytes_of(1) + bytes_of(2);
  attention.result_bytes = bytes_of(2);
  const int way = attention.position % split.head_ways;
  const double tokens = static_cast<double>(own.call.shape(0)[2]) / split.ring_size();
  attention.query_count = tokens * queries_of(way);
  attention.key_count = tokens * static_cast<double>(attention.rounds.back()[way].key.size());
  if (query[1] > 0)
    attention.imbalance = queries_of(way) * split.head_ways / static_cast<double>(query[1]);
  return attention;
}

void Spreading::add_attention_traffic(std::vector<Traffic>& all, int node, double rows) const {
  using enum Traffic::Among;
  const Graph::Node& own = usage_.graph.nodes[node];
  const Attention attention = attention_at(node, rows);
  if (attention.edge) {
    const double bytes = attention.key_bytes *
                         static_cast<double>(*attention.edge * attention.rounds[0][0].key.size());
    for (const Work pass : {Work::kForward, Work::kInputGradient})
      all.push_back({StepKind::kPermute, kContext, pass, bytes});
    return;
  }
  const ContextSplit split = arrangement_.context();
  const int ring_size = split.ring_size();
  const int place = attention.position / split.head_ways;
  const int way = attention.position % split.head_ways;
  const Shape bounds = bounds_of_tokens(own.call.shape(0)[2], arrangement_);
  const bool is_zigzag = own.call.flag("is_causal") || own.operands.size() > 3;
  const Shape tokens = tokens_by_place(bounds, split, is_zigzag);
  const auto add_regrouping = [&](const std::vector<Heads>& round, Range Heads::* kind,
                                  double bytes) {
    if (cluster_.software.keeps_ring_order && split.head_ways == 1) return;
    int64_t heads = 0;
    for (const Heads& other : round) heads += (other.*kind).size();
    const int64_t outside = heads * (bounds[attention.position + 1] - bounds[attention.position]);
    const auto larger =
        static_cast<double>(std::max(outside, (round[way].*kind).size() * tokens[place]));
    for (const Work pass : {Work::kForward, Work::kInputGradient})
      add_messages(all, {StepKind::kAllToAll, kContext, pass, larger * bytes});
  };
  // The keys' gradients follow them in full precision, and take one more step to get home.
  const int widening = std::max(4 / own.call.operands[0].element_size, 1);
  for (size_t index = 0; index < attention.rounds.size(); ++index) {
    const std::vector<Heads>& round = attention.rounds[index];
    add_regrouping(round, &Heads::query, attention.query_bytes);
    add_regrouping(round, &Heads::query, attention.result_bytes);
    if (index == 0 || !share_keys(attention.rounds[index - 1], round))
      add_regrouping(round, &Heads::key, attention.key_bytes);
    for (int step = 0; ring_size > 1 && step < ring_size; ++step) {
      const int64_t larger = std::max(tokens[(place + ring_size - step) % ring_size],
                                      tokens[(place + 2 * ring_size - step - 1) % ring_size]);
      const double bytes =
          attention.key_bytes * static_cast<double>(larger * round[way].key.size());
      const bool is_last = step + 1 == ring_size;
      add_messages(all, {StepKind::kPermute, kRing, Work::kInputGradient, bytes * widening, 1,
                         is_last ? 1.0 : 0.0});
      if (is_last) continue;
      for (const Work pass : {Work::kForward, Work::kInputGradient})
        add_messages(all, {StepKind::kPermute, kRing, pass, bytes, 1, 0});
    }
  }
}

void Spreading::add_marked_traffic(std::vector<Traffic>& all, int node, double rows) const {
  const Graph::Node& own = usage_.graph.nodes[node];
  const Shape shape = shards_.shape(*trace_.nodes[node].strategy->operands[0]);
  for (const ContextMessage& message : context_traffic_.messages_of(own, shape)) {
    const auto bytes =
        static_cast<double>(message.element_count * own.call.operands[0].element_size);
    all.push_back({message.kind, Traffic::Among::kContext,
                   message.is_forward ? Work::kForward : Work::kInputGradient,
                   shards_.scaled(own.operands[0], bytes).at(rows), 1, 1, message.parts});
  }
}

// A token travels once for each expert that it has chosen.
double Spreading::routed_bytes(int node, double own_rows) const {
  const Graph::Node& own = usage_.graph.nodes[node];
  return shards_.bytes(own.operands[0], *trace_.nodes[node].strategy->operands[0]).at(own_rows) *
         static_cast<double>(own.call.shape(1).back());
}

std::vector<Traffic> Spreading::traffic_of(int node, double rows, double routed_rows) const {
  using enum Traffic::Among;
  const Graph::Node& own = usage_.graph.nodes[node];
  std::vector<Traffic> all;
  if (routes_tokens(node)) {
    const double bytes =
        routed_bytes(node, std::max(own_rows(rows), routed_rows * own_share(node)));
    // The counts are gathered first, with two for choices out of range and a mark of the layer.
    const int64_t counts = (own.call.shape(3)[0] + 3) * arrangement_.degrees.ep;
    const double bare =
        1.0 / expert_round_count(static_cast<int64_t>(routed_bytes(node, routed_rows)),
                                 own.call.shape(3)[0], arrangement_.degrees.ep);
    all = {{StepKind::kAllToAll, kExperts, Work::kForward, bytes, 2, 2 * bare},
           {StepKind::kAllGather, kExperts, Work::kForward,
            static_cast<double>(counts * sizeof(int64_t))}};
    // A gradient goes to the experts if they or the tokens need one, and comes back for the tokens.
    const auto has_gradient = [&](int value) { return usage_.values[value].has_gradient; };
    const int backward = has_gradient(own.operands[0])
                             ? 2
                             : static_cast<int>(std::any_of(own.operands.begin() + 3,
                                                            own.operands.end(), has_gradient));
    if (backward > 0) {
      all.push_back(
          {StepKind::kAllToAll, kExperts, Work::kInputGradient, bytes, backward, backward * bare});
    }
  } else if (attends_in_context(node)) {
    add_attention_traffic(all, node, rows);
  } else if (exchanges_tokens(node)) {
    add_marked_traffic(all, node, rows);
  } else if (node == lookup_) {
    // Every rank checks all ids, so that all refuse a bad one together.
    const Amount ids = shards_.bytes(own.operands[1], *Layout::replicated(own.call.shape(1)));
    all = {{StepKind::kAllGather, kContext, Work::kForward, ids.at(rows)}};
  }
  if (!usage_.nodes[node].has_gradient)
    std::erase_if(all, [](const Traffic& traffic) { return traffic.pass != Work::kForward; });
  return all;
}

double Spreading::seconds_of(const Traffic& traffic) const {
  const Network& network = cluster_.network;
  const ContextSplit split = arrangement_.context();
  if (traffic.kind == StepKind::kPermute) {
    const AxisPlace ring =
        traffic.among == Traffic::Among::kRing
            ? arrangement_.place_in_shard_axis(split.ring_size(), split.head_ways)
            : arrangement_.place_in_shard_axis(split.size, 1);
    return send_cost(ring.reach(network), network).seconds(traffic.bytes);
  }
  const int size = traffic.among == Traffic::Among::kExperts ? arrangement_.degrees.ep : split.size;
  const double factor =
      traffic.among == Traffic::Among::kExperts ? cluster_.software.expert_traffic_factor : 1;
  return all_to_all_cost(arrangement_.place_in_shard_axis(size, 1).reach(network), network)
      .seconds(traffic.bytes * factor);
}

Effort Spreading::effort_of(int node, Work pass, double rows) const {
  Effort effort;
  const bool attends = attends_in_context(node);
  const bool routes = routes_tokens(node);
  const Attention attention = attends ? attention_at(node, rows) : Attention{};
  const double load = routes ? own_share(node) * arrangement_.degrees.ep : attention.imbalance;
  for (Kernel kernel : trace_.nodes[node].kernels) {
    if (kernel.pass != pass) continue;
    kernel.bytes.fixed *= own_share(node);
    kernel.elements.fixed *= own_share(node);
    effort +=
        {kernel.operator_count, device_seconds(kernel, own_rows(rows) * load, cluster_.device)};
  }
  if (!attends && !routes && node != lookup_ && !exchanges_tokens(node)) return effort;
  const double computing = effort.device_seconds;
  double hideable = 0;
  for (const Traffic& traffic : traffic_of(node, rows, own_rows(rows) * arrangement_.degrees.ep)) {
    if (traffic.pass != pass) continue;
    const double seconds = seconds_of(traffic);
    hideable += seconds * (traffic.count - traffic.bare_count);
    // What is sent is first packed.
    effort += {kOperatorsPerMessage * traffic.count,
               traffic.count * stream_seconds(2 * traffic.bytes, cluster_.device),
               seconds * traffic.count, static_cast<double>(traffic.count)};
  }
  effort.network_seconds -= cluster_.software.overlap * std::min(hideable, computing);
  if (attends && computing > 0) {
    const auto rounds = static_cast<double>(attention.rounds.size());
    const double steps = attention.edge ? 1 : rounds * arrangement_.context().ring_size();
    const double results = attention.result_bytes * attention.query_count / rounds;
    effort += {kOperatorsPerStep * steps, steps * stream_seconds(3 * results, cluster_.device)};
  }
  (routes ? effort.expert_seconds : effort.context_seconds) = effort.network_seconds;
  return effort;
}

// The result is kept twice: as attention has made it, and as the next product reads it.
double Spreading::kept_bytes(int node, double rows) const {
  if (!attends_in_context(node) || !usage_.nodes[node].has_gradient) return 0;
  const Attention attention = attention_at(node, rows);
  return attention.result_bytes * attention.query_count;
}

double Spreading::scratch_bytes(int node, double rows) const {
  if (routes_tokens(node))
    return 2 * routed_bytes(node, own_rows(rows) * arrangement_.degrees.ep * own_share(node));
  if (!attends_in_context(node)) return 0;
  const Attention attention = attention_at(node, rows);
  const double round =
      attention.query_bytes * attention.query_count / static_cast<double>(attention.rounds.size()) +
      attention.key_bytes * attention.key_count;
  return 4 * round * std::max(4 / usage_.graph.nodes[node].call.operands[0].element_size, 1);
}

}  // namespace shardwright
