#include "shardwright/core/planner/spreading.h"

#include <algorithm>

namespace shardwright {
namespace {

// For each step of a ring in each round: two tiles, and merging each.
constexpr double kOperatorsPerStep = 24;
constexpr double kOperatorsPerMessage = 6;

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
                     const Cluster& cluster)
    : usage_(usage), trace_(trace), arrangement_(arrangement), cluster_(cluster) {}

bool Spreading::routes_tokens(int node) const {
  return arrangement_.degrees.ep > 1 &&
         usage_.nodes[node].derivative.family == Derivative::Family::kExperts;
}

bool Spreading::attends_in_context(int node) const {
  return arrangement_.degrees.cp > 1 &&
         usage_.nodes[node].derivative.family == Derivative::Family::kAttention &&
         usage_.graph.nodes[node].call.dim_count(0) == 4;
}

double Spreading::own_share(int node) const {
  return routes_tokens(node) ? arrangement_.share_of_experts(usage_.expert_count) : 1;
}

Spreading::Attention Spreading::attention_at(int node, double rows) const {
  const Graph::Node& own = usage_.graph.nodes[node];
  const std::vector<LayoutRef>& layouts = trace_.nodes[node].strategy->operands;
  const Shards shards(usage_);
  const auto bytes_of = [&](int operand) {
    return shards.bytes(own.operands[operand], *layouts[operand]).at(rows);
  };
  const int64_t query_heads = std::max<int64_t>(shards.shape(*layouts[0])[1], 1);
  const int64_t key_heads = std::clamp<int64_t>(shards.shape(*layouts[1])[1], 1, query_heads);
  const ContextSplit split = arrangement_.context();
  const auto rounds = rounds_of_heads(query_heads, key_heads, split);
  int64_t queries = 0;
  int64_t keys = 0;
  const size_t key_rounds = share_keys(rounds.front(), rounds.back()) ? 1 : rounds.size();
  // The last way has the most.
  for (size_t round = 0; round < rounds.size(); ++round) {
    queries += rounds[round].back().query.size();
    keys += round < key_rounds ? rounds[round].back().key.size() : 0;
  }
  if (key_heads < split.head_ways) queries = std::max(queries, rounds[0][0].query.size());
  const auto over_even = [&](int64_t count, int64_t all) {
    return static_cast<double>(count * split.head_ways) / static_cast<double>(all);
  };
  const double imbalance = over_even(queries, query_heads);
  const double query_bytes = bytes_of(0) * imbalance / static_cast<double>(rounds.size());
  return {
      query_bytes,
      (bytes_of(1) + bytes_of(2)) * over_even(keys, key_heads) / static_cast<double>(key_rounds),
      query_bytes * static_cast<double>(own.call.shape(2).back()) /
          static_cast<double>(own.call.shape(0).back()),
      static_cast<int>(rounds.size()),
      static_cast<int>(key_rounds),
      imbalance,
      own.call.operands[0].element_size};
}

std::vector<Traffic> Spreading::traffic_of(int node, double rows) const {
  using enum Traffic::Among;
  constexpr Work kBack = Work::kInputGradient;
  std::vector<Traffic> all;
  if (routes_tokens(node)) {
    const Graph::Node& own = usage_.graph.nodes[node];
    const double bytes =
        Shards(usage_).bytes(own.operands[0], *trace_.nodes[node].strategy->operands[0]).at(rows) *
        static_cast<double>(own.call.shape(1).back()) * own_share(node) * arrangement_.degrees.ep;
    all = {{kExperts, Work::kForward, bytes, 2, 2}, {kExperts, kBack, bytes, 2, 2}};
  } else if (attends_in_context(node)) {
    const Attention one = attention_at(node, rows);
    for (const Work pass : {Work::kForward, kBack}) {
      all.push_back({kContext, pass, one.query_bytes, one.rounds});
      all.push_back({kContext, pass, one.key_bytes, one.key_rounds});
      all.push_back({kContext, pass, one.result_bytes, one.rounds});
    }
    if (const int size = arrangement_.context().ring_size(); size > 1) {
      for (const Work pass : {Work::kForward, kBack})
        all.push_back({kRing, pass, one.key_bytes, one.rounds * (size - 1), 0});
      // The keys' gradients follow them in full precision, and take one more step to get home.
      all.push_back({kRing, kBack, one.key_bytes * std::max(4 / one.element_size, 1),
                     one.rounds * size, static_cast<double>(one.rounds)});
    }
  }
  if (!usage_.nodes[node].has_gradient)
    std::erase_if(all, [](const Traffic& one) { return one.pass != Work::kForward; });
  return all;
}

double Spreading::seconds_of(const Traffic& traffic) const {
  const Network& network = cluster_.network;
  const ContextSplit split = arrangement_.context();
  if (traffic.among == Traffic::Among::kRing) {
    const AxisPlace ring = arrangement_.place_in_shard_axis(split.ring_size(), split.head_ways);
    return send_cost(ring.reach(network), network).seconds(traffic.bytes);
  }
  const int size = traffic.among == Traffic::Among::kExperts ? arrangement_.degrees.ep : split.size;
  return all_to_all_cost(arrangement_.place_in_shard_axis(size, 1).reach(network), network)
      .seconds(traffic.bytes);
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
    effort += {kernel.operator_count, device_seconds(kernel, rows * load, cluster_.device)};
  }
  if (!attends && !routes) return effort;
  const double computing = effort.device_seconds;
  double hideable = 0;
  for (const Traffic& traffic : traffic_of(node, rows)) {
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
    const double steps = attention.rounds * arrangement_.context().ring_size();
    effort += {kOperatorsPerStep * steps,
               steps * stream_seconds(3 * attention.result_bytes, cluster_.device)};
  }
  // The counts are gathered first, and the host waits for them.
  if (routes && pass == Work::kForward) effort += {0, 0, seconds_of({Traffic::Among::kExperts}), 1};
  (attends ? effort.context_seconds : effort.expert_seconds) = effort.network_seconds;
  return effort;
}

// The result is kept twice: as attention has made it, and as the next product reads it.
double Spreading::kept_bytes(int node, double rows) const {
  if (!attends_in_context(node) || !usage_.nodes[node].has_gradient) return 0;
  const Attention one = attention_at(node, rows);
  return one.result_bytes * one.rounds;
}

double Spreading::scratch_bytes(int node, double rows) const {
  if (routes_tokens(node)) return 2 * traffic_of(node, rows)[0].bytes;
  if (!attends_in_context(node)) return 0;
  const Attention one = attention_at(node, rows);
  return 4 * (one.query_bytes + one.key_bytes) * std::max(4 / one.element_size, 1);
}

}  // namespace shardwright
