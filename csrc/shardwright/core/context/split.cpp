#include "shardwright/core/context/split.h"

#include <algorithm>

namespace shardwright {
namespace {

// The first round's way in and the last one's way out are all that the computation waits for.
constexpr int64_t kMostRounds = 4;

Heads with_queries(Range key, int64_t group) { return {{key.begin * group, key.end * group}, key}; }

Heads heads_of_way(int64_t key_heads, int64_t group, int ways, int way) {
  if (key_heads == 0 || key_heads >= ways)
    return with_queries(even_share({0, key_heads}, ways, way), group);
  int64_t head = 0;
  while (even_share({0, ways}, key_heads, head).end <= way) ++head;
  const Range sharers = even_share({0, ways}, key_heads, head);
  const Range query =
      even_share({head * group, (head + 1) * group}, sharers.size(), way - sharers.begin);
  return query.size() == 0 ? Heads{} : Heads{query, {head, head + 1}};
}

}  // namespace

Range even_share(Range whole, int64_t count, int64_t index) {
  return {whole.begin + whole.size() * index / count,
          whole.begin + whole.size() * (index + 1) / count};
}

std::vector<Range> zigzag_runs(int64_t length, int ring_size, int place) {
  const int64_t count = int64_t{2} * ring_size;
  const Range early = even_share({0, length}, count, place);
  const Range late = even_share({0, length}, count, count - 1 - place);
  if (early.end == late.begin) return {{early.begin, late.end}};
  return {early, late};
}

std::vector<std::vector<Heads>> rounds_of_heads(int64_t query_heads, int64_t key_heads,
                                                const ContextSplit& split) {
  const int64_t group = key_heads == 0 ? 0 : query_heads / key_heads;
  // Rounds within one KV head would each send it around the ring.
  const bool cuts_groups = key_heads <= split.head_ways && split.ring_size() == 1;
  const int64_t count = std::clamp<int64_t>(
      (cuts_groups ? query_heads : key_heads) / split.head_ways, 1, kMostRounds);
  std::vector<std::vector<Heads>> rounds(count);
  for (int way = 0; way < split.head_ways; ++way) {
    const Heads own = heads_of_way(key_heads, group, split.head_ways, way);
    for (int64_t round = 0; round < count; ++round) {
      rounds[round].push_back(cuts_groups || count == 1
                                  ? Heads{even_share(own.query, count, round), own.key}
                                  : with_queries(even_share(own.key, count, round), group));
    }
  }
  return rounds;
}

bool share_keys(const std::vector<Heads>& first, const std::vector<Heads>& second) {
  return std::ranges::equal(first, second, {}, &Heads::key, &Heads::key);
}

}  // namespace shardwright
