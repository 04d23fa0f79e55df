#include "shardwright/core/search/elimination.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <utility>

#include "shardwright/core/search/greedy.h"

namespace shardwright {
namespace {

constexpr double kLargestTable = 2e5;
constexpr size_t kLongestFrontier = 256;
constexpr size_t kMostSums = 1'000'000;
constexpr double kNoByteLimit = std::numeric_limits<double>::infinity();

// The nodes in the order of their elimination, and the options that each may take.
struct Ordering {
  std::vector<int> nodes;
  std::vector<std::vector<int>> options;
};

class Orderer {
 public:
  Orderer(const Choices& choices, double byte_price)
      : choices_(choices), byte_price_(byte_price), neighbours_(choices.nodes.size()) {
    for (int node = 0; node < std::ssize(choices.nodes); ++node) {
      std::vector<int>& options = ordering_.options.emplace_back();
      for (int option = 0; option < choices.option_count(node); ++option) options.push_back(option);
    }
    for (const Choices::Edge& edge : choices.edges) join(edge.first, edge.second);
  }

  // Always the node with the smallest table next.
  Ordering run() && {
    for (int node = 0; node < std::ssize(neighbours_); ++node)
      waiting_.emplace(entries(node), node);
    while (!waiting_.empty()) {
      const auto [size, node] = *waiting_.begin();
      if (size > kLargestTable) {
        fix(*std::ranges::max_element(neighbours_[node], {},
                                      [&](int other) { return neighbours_[other].size(); }));
        continue;
      }
      ordering_.nodes.push_back(node);
      waiting_.erase(waiting_.begin());
      remove(node, true);
    }
    return std::move(ordering_);
  }

 private:
  // A node with one option adds nothing to any table.
  void join(int first, int second) {
    if (first == second || std::min(option_count(first), option_count(second)) == 1) return;
    neighbours_[first].insert(second);
    neighbours_[second].insert(first);
  }

  double option_count(int node) const {
    return static_cast<double>(ordering_.options[node].size());
  }

  double entries(int node) const {
    double count = option_count(node);
    for (const int other : neighbours_[node]) count *= option_count(other);
    return count;
  }

  void remove(int node, bool joins_neighbours) {
    const std::set<int> around = std::exchange(neighbours_[node], {});
    for (const int other : around) waiting_.erase({entries(other), other});
    for (const int other : around) {
      neighbours_[other].erase(node);
      if (!joins_neighbours) continue;
      for (const int third : around) join(other, third);
    }
    for (const int other : around) waiting_.emplace(entries(other), other);
  }

  void fix(int node) {
    if (greedy_.empty()) greedy_ = cut_from_heaviest(choices_, byte_price_);
    waiting_.erase({entries(node), node});
    remove(node, false);
    ordering_.options[node] = {greedy_[node]};
    waiting_.emplace(1, node);
  }

  const Choices& choices_;
  double byte_price_;
  std::vector<std::set<int>> neighbours_;
  std::set<std::pair<double, int>> waiting_;
  Ordering ordering_;
  Picks greedy_;
};

// Which partial solutions are kept: those within `slack` of the cheapest at `byte_price`.
struct Pruning {
  double byte_price = 0;
  double slack = 0;
  double byte_limit = kNoByteLimit;
};

class Elimination {
 public:
  Elimination(const Choices& choices, const Ordering& ordering, const Pruning& pruning)
      : choices_(choices), ordering_(ordering), pruning_(pruning), place_(choices.nodes.size()) {
    for (int index = 0; index < std::ssize(place_); ++index) place_[ordering.nodes[index]] = index;
    buckets_.resize(place_.size() + 1);
    for (int node = 0; node < std::ssize(place_); ++node) add_node(node);
    for (const Choices::Edge& edge : choices.edges) add_edge(edge);
  }

  // Nothing if all was pruned, or if frontiers have taken too much work.
  std::optional<Picks> run() && {
    for (size_t index = 0; index < place_.size(); ++index) {
      if (!buckets_[index].empty()) file(without_first(sum_of(std::move(buckets_[index]))));
      if (pruning_.slack > 0 && sum_count_ > kMostSums) return std::nullopt;
    }
    const Frontier last = sum_of(std::move(buckets_.back())).frontiers[0];
    if (last.empty()) return std::nullopt;
    Picks picks(place_.size());
    for (std::vector<int> stack{last.back().origin}; !stack.empty();) {
      const int origin = stack.back();
      stack.pop_back();
      if (origin < 0) continue;
      const auto [is_pick, first, second] = origins_[origin];
      if (is_pick) picks[first] = second;
      if (!is_pick) stack.insert(stack.end(), {first, second});
    }
    return picks;
  }

 private:
  // A node and its option, or two other origins.
  struct Origin {
    bool is_pick = false;
    int first = -1;
    int second = -1;
  };
  struct Point {
    Price price;
    int origin = -1;
    // Until it is known to survive, the second half of its origin.
    int partner = -1;
  };
  // From the least memory to the least time.
  using Frontier = std::vector<Point>;
  struct Table {
    // Places in the ordering, ascending. The first varies slowest.
    std::vector<int> scope;
    std::vector<Frontier> frontiers;
  };

  const std::vector<int>& options_at(int place) const {
    return ordering_.options[ordering_.nodes[place]];
  }

  Table table_over(std::vector<int> scope) const {
    std::ranges::sort(scope);
    scope.erase(std::ranges::unique(scope).begin(), scope.end());
    std::erase_if(scope, [&](int place) { return options_at(place).size() == 1; });
    size_t size = 1;
    for (const int place : scope) size *= options_at(place).size();
    return {std::move(scope), std::vector<Frontier>(size)};
  }

  void file(Table table) {
    buckets_[table.scope.empty() ? place_.size() : table.scope[0]].push_back(std::move(table));
  }

  void add_node(int node) {
    Table table = table_over({place_[node]});
    for (size_t index = 0; index < table.frontiers.size(); ++index) {
      const int option = ordering_.options[node][index];
      table.frontiers[index] = {
          {choices_.nodes[node].options[option], static_cast<int>(origins_.size())}};
      origins_.push_back({true, node, option});
    }
    file(std::move(table));
  }

  void add_edge(const Choices::Edge& edge) {
    Table table = table_over({place_[edge.first], place_[edge.second]});
    const bool is_turned = place_[edge.first] > place_[edge.second];
    const int width = choices_.option_count(edge.second);
    auto frontier = table.frontiers.begin();
    for (const int slow : ordering_.options[is_turned ? edge.second : edge.first]) {
      for (const int fast : ordering_.options[is_turned ? edge.first : edge.second])
        *frontier++ = {{{edge.seconds[is_turned ? fast * width + slow : slow * width + fast], 0}}};
    }
    file(std::move(table));
  }

  void prune(Frontier& points) const {
    if (points.size() > 1) {
      const auto cost = [&](const Point& point) { return point.price.at(pruning_.byte_price); };
      const double most = cost(std::ranges::min(points, {}, cost)) + pruning_.slack;
      std::erase_if(points, [&](const Point& point) { return cost(point) > most; });
      std::ranges::stable_sort(points, {}, [](const Point& point) {
        return std::pair(point.price.bytes, point.price.seconds);
      });
    }
    size_t kept = 0;
    for (const Point& point : points) {
      const bool is_faster =
          kept == 0 || (pruning_.slack > 0 && point.price.seconds < points[kept - 1].price.seconds);
      if (is_faster && point.price.bytes <= pruning_.byte_limit) points[kept++] = point;
    }
    for (size_t index = 0; kept > kLongestFrontier && index < kLongestFrontier; ++index)
      points[index] = points[index * (kept - 1) / (kLongestFrontier - 1)];
    points.resize(std::min(kept, kLongestFrontier));
  }

  Frontier all_sums(const Frontier& first, const Frontier& second) {
    sum_count_ += first.size() * second.size();
    Frontier points;
    points.reserve(first.size() * second.size());
    for (const Point& point : first) {
      for (const Point& other : second)
        points.push_back({point.price + other.price, point.origin, other.origin});
    }
    prune(points);
    for (Point& point : points) {
      const int partner = std::exchange(point.partner, -1);
      if (std::min(point.origin, partner) >= 0) origins_.push_back({false, point.origin, partner});
      point.origin = std::min(point.origin, partner) >= 0 ? static_cast<int>(origins_.size()) - 1
                                                          : std::max(point.origin, partner);
    }
    return {points.begin(), points.end()};
  }

  // Where the entry of a wider table lies in `part`.
  size_t entry_within(const Table& part, const Table& whole, size_t entry) const {
    size_t index = 0;
    size_t stride = 1;
    auto own = part.scope.rbegin();
    for (auto place = whole.scope.rbegin(); own != part.scope.rend(); ++place) {
      const size_t count = options_at(*place).size();
      if (*place == *own) {
        index += entry % count * stride;
        stride *= count;
        ++own;
      }
      entry /= count;
    }
    return index;
  }

  Table sum_of(std::vector<Table> tables) {
    std::ranges::stable_sort(tables, {}, [](const Table& table) { return table.frontiers.size(); });
    Table sum{{}, {{Point{}}}};
    for (const Table& table : tables) {
      std::vector<int> scope = sum.scope;
      scope.insert(scope.end(), table.scope.begin(), table.scope.end());
      Table wider = table_over(std::move(scope));
      for (size_t entry = 0; entry < wider.frontiers.size(); ++entry) {
        wider.frontiers[entry] = all_sums(sum.frontiers[entry_within(sum, wider, entry)],
                                          table.frontiers[entry_within(table, wider, entry)]);
      }
      sum = std::move(wider);
    }
    return sum;
  }

  Table without_first(const Table& table) const {
    Table rest = table_over({table.scope.begin() + 1, table.scope.end()});
    for (size_t entry = 0; entry < table.frontiers.size(); ++entry) {
      Frontier& points = rest.frontiers[entry % rest.frontiers.size()];
      points.insert(points.end(), table.frontiers[entry].begin(), table.frontiers[entry].end());
    }
    for (Frontier& points : rest.frontiers) prune(points);
    return rest;
  }

  const Choices& choices_;
  const Ordering& ordering_;
  Pruning pruning_;
  std::vector<int> place_;
  // By place, the tables in which it comes first. Those without a scope come last.
  std::vector<std::vector<Table>> buckets_;
  std::vector<Origin> origins_;
  size_t sum_count_ = 0;
};

Picks solve(const Choices& choices, const Ordering& ordering, double byte_price) {
  return Elimination(choices, ordering, {byte_price}).run().value_or(Picks{});
}

Picks leanest_picks(const Choices& choices, const Ordering& ordering) {
  Picks picks;
  for (size_t node = 0; node < choices.nodes.size(); ++node) {
    picks.push_back(std::ranges::min(ordering.options[node], {}, [&](int option) {
      return choices.nodes[node].options[option].bytes;
    }));
  }
  return picks;
}

}  // namespace

Picks cheapest_picks(const Choices& choices, double byte_price) {
  return solve(choices, Orderer(choices, byte_price).run(), byte_price);
}

// A price on memory finds the corners of the frontier's convex hull on both sides of the limit. A
// better plan that fits lies under the line between them, which rules out most partial solutions.
Picks fastest_picks_within(const Choices& choices, double byte_limit) {
  const Ordering ordering = Orderer(choices, 0).run();
  Picks fastest = solve(choices, ordering, 0);
  Price over = choices.price_of(fastest);
  Picks best = leanest_picks(choices, ordering);
  Price within = choices.price_of(best);
  // Sums in another order differ in their last bits.
  byte_limit = std::max(byte_limit, within.bytes) * (1 + 1e-12);
  if (over.bytes <= byte_limit) return fastest;

  double byte_price = 0;
  double least_cost = 0;
  constexpr int kMostCorners = 32;
  for (int corner = 0; corner < kMostCorners; ++corner) {
    byte_price = std::max(within.seconds - over.seconds, 0.0) / (over.bytes - within.bytes);
    Picks picks = solve(choices, ordering, byte_price);
    const Price price = choices.price_of(picks);
    least_cost = price.at(byte_price);
    if (least_cost >= within.at(byte_price) * (1 - 1e-12)) break;
    if (price.bytes > byte_limit) over = price;
    if (price.bytes <= byte_limit) std::tie(best, within) = std::pair(std::move(picks), price);
  }
  const double slack = within.seconds + byte_price * byte_limit - least_cost * (1 - 1e-9);
  const std::optional<Picks> found =
      Elimination(choices, ordering, {byte_price, slack, byte_limit}).run();
  return found && choices.price_of(*found).seconds < within.seconds ? *found : best;
}

}  // namespace shardwright
