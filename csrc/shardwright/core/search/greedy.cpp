#include "shardwright/core/search/greedy.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

namespace shardwright {
namespace {

class Descent {
 public:
  Descent(const Choices& choices, double byte_price)
      : choices_(choices),
        byte_price_(byte_price),
        picks_(choices.nodes.size()),
        is_decided_(choices.nodes.size()),
        edges_of_(choices.nodes.size()) {
    for (const Choices::Edge& edge : choices.edges) {
      edges_of_[edge.first].push_back(&edge);
      edges_of_[edge.second].push_back(&edge);
    }
  }

  const Picks& picks() const { return picks_; }

  void spread_pins() {
    std::vector<int> reached;
    for (int node = 0; node < std::ssize(picks_); ++node) {
      if (choices_.nodes[node].is_pinned) reached.push_back(node);
    }
    settle(flood(reached));
    decide_changed();
  }

  void visit_operators() {
    std::vector<int> order(picks_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int node) {
      return choices_.nodes[node].options[0].at(byte_price_);
    });
    // A split that an earlier trial has spread to would spread back over the same nodes.
    std::set<std::pair<int, int>> tried;
    for (const int node : order) {
      if (choices_.nodes[node].is_operator && !is_decided_[node]) visit(node, tried);
    }
  }

  void reopen() { is_decided_.assign(is_decided_.size(), false); }

 private:
  static int other_end(const Choices::Edge& edge, int node) {
    return edge.first == node ? edge.second : edge.first;
  }

  double edge_seconds(const Choices::Edge& edge, int node, int option) {
    const int current = std::exchange(picks_[node], option);
    const double seconds = choices_.seconds_of(edge, picks_);
    picks_[node] = current;
    return seconds;
  }

  double cost_around(int node, int option) {
    double cost = choices_.nodes[node].options[option].at(byte_price_);
    for (const Choices::Edge* edge : edges_of_[node]) cost += edge_seconds(*edge, node, option);
    return cost;
  }

  // Among those that make `free_edge` cost nothing, if one is given. A tensor then follows the
  // split as far as it can, although it could also be sliced for free.
  std::optional<int> cheapest_option(int node, const Choices::Edge* free_edge) {
    std::optional<int> best;
    const std::vector<int>& shard_counts = choices_.nodes[node].shard_counts;
    std::pair least(0, std::numeric_limits<double>::infinity());
    for (int option = 0; option < choices_.option_count(node); ++option) {
      if (free_edge != nullptr && edge_seconds(*free_edge, node, option) > 0) continue;
      const bool follows = free_edge != nullptr && !shard_counts.empty();
      const std::pair cost(follows ? -shard_counts[option] : 0, cost_around(node, option));
      if (cost < least) std::tie(best, least) = std::pair(option, cost);
    }
    return best;
  }

  void pick(int node, int option) {
    if (option == picks_[node]) return;
    change_ += cost_around(node, option) - cost_around(node, picks_[node]);
    history_.emplace_back(node, std::exchange(picks_[node], option));
  }

  void undo() {
    for (; !history_.empty(); history_.pop_back())
      picks_[history_.back().first] = history_.back().second;
    change_ = 0;
  }

  void decide_changed() {
    for (const auto& [node, before] : std::exchange(history_, {}))
      is_decided_[node] = choices_.nodes[node].is_operator;
    change_ = 0;
  }

  // Returns the nodes that it has reached.
  std::vector<int> flood(std::vector<int> reached) {
    std::set<int> seen(reached.begin(), reached.end());
    for (size_t next = 0; next < reached.size(); ++next) {
      const int node = reached[next];
      for (const Choices::Edge* edge : edges_of_[node]) {
        const int other = other_end(*edge, node);
        if (is_decided_[other] || seen.contains(other) || choices_.seconds_of(*edge, picks_) == 0)
          continue;
        if (const std::optional<int> option = cheapest_option(other, edge)) {
          pick(other, *option);
          seen.insert(other);
          reached.push_back(other);
        }
      }
    }
    return reached;
  }

  // Tensors take the layout that suits the operators on both sides.
  void settle(const std::vector<int>& reached) {
    const auto settle_tensor = [&](int node) {
      if (!choices_.nodes[node].is_operator) pick(node, cheapest_option(node, nullptr).value_or(0));
    };
    for (const int node : reached) {
      settle_tensor(node);
      for (const Choices::Edge* edge : edges_of_[node]) settle_tensor(other_end(*edge, node));
    }
  }

  void try_option(int node, int option) {
    pick(node, option);
    settle(flood({node}));
  }

  void visit(int node, std::set<std::pair<int, int>>& tried) {
    // Sums that include penalties carry their rounding errors.
    double best_change = -1e-6 * choices_.nodes[node].options[0].at(byte_price_);
    std::optional<int> best;
    for (int option = 0; option < choices_.option_count(node); ++option) {
      if (option == picks_[node] || tried.contains({node, option})) continue;
      try_option(node, option);
      if (change_ < best_change) std::tie(best, best_change) = std::pair(option, change_);
      if (change_ >= 0) {
        for (const auto& [other, before] : history_) tried.emplace(other, picks_[other]);
      }
      undo();
    }
    if (!best) return;
    try_option(node, *best);
    decide_changed();
  }

  const Choices& choices_;
  double byte_price_;
  Picks picks_;
  std::vector<bool> is_decided_;
  std::vector<std::vector<const Choices::Edge*>> edges_of_;
  // Since the last decision: each changed node with its former option, and the change in cost.
  std::vector<std::pair<int, int>> history_;
  double change_ = 0;
};

}  // namespace

Picks spread_pins(const Choices& choices) {
  Descent descent(choices, 0);
  descent.spread_pins();
  return descent.picks();
}

Picks cut_from_heaviest(const Choices& choices, double byte_price) {
  Descent descent(choices, byte_price);
  descent.spread_pins();
  // Later splits change what the first ones are worth, so each is looked at again.
  for (int round = 0; round < 2; ++round) {
    descent.visit_operators();
    descent.visit_operators();
    descent.reopen();
  }
  return descent.picks();
}

}  // namespace shardwright
