#include "shardwright/runtime/context/mask.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <algorithm>
#include <bit>

namespace shardwright {
namespace {

// Small tiles skip more of what is hidden, and large ones keep a kernel busy.
int64_t tile_side(int64_t length) {
  constexpr int64_t kTilesAlong = 16;
  return std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(length))) / kTilesAlong, 4, 1024);
}

Range moved_by(Range range, int64_t offset) { return {range.begin + offset, range.end + offset}; }

// Which keys of a strip any query sees, and which all of them see. A strip is some queries against
// a whole run of keys.
struct StripSummary {
  at::Tensor by_any;
  at::Tensor by_all;
  // Whether the queries see themselves and each other causally.
  bool is_causal_within = false;
};

// `diagonal` says which of the keys the queries themselves are.
StripSummary summary_of(const at::Tensor& strip, Range diagonal) {
  const at::Tensor bytes = strip.view(at::kByte);
  const at::Tensor seen = at::stack({bytes.amax({0, 1, 2}), bytes.amin({0, 1, 2})}).cpu();
  if (diagonal.begin < 0 || diagonal.end > strip.size(3)) return {seen[0], seen[1]};
  const at::Tensor part = strip.slice(3, diagonal.begin, diagonal.end);
  return {seen[0], seen[1], part.equal(at::ones_like(part).tril_())};
}

// Works the same out on the host, in time linear in the keys.
StripSummary summary_of(const AttentionMask::Spans& spans, Range rows, Range queries, Range keys) {
  const auto of_rows = [&](const at::Tensor& all) {
    return all.size(0) == 1 ? all : all.slice(0, rows.begin, rows.end);
  };
  const at::Tensor first = of_rows(spans.first_keys);
  const at::Tensor earliest = first.narrow(1, queries.begin, 1);
  const at::Tensor latest = first.narrow(1, queries.end - 1, 1);
  const at::Tensor is_live = of_rows(spans.live_keys);
  const at::Tensor key = at::arange(keys.begin, keys.end, at::kLong);
  const at::Tensor live = is_live.slice(1, keys.begin, keys.end);
  return {(live & (key >= earliest) & (key < queries.end)).any(0).view(at::kByte),
          (live & (key >= latest) & (key <= queries.begin)).all(0).view(at::kByte),
          ((latest <= queries.begin) & is_live.slice(1, queries.begin, queries.end))
              .all()
              .item<bool>()};
}

// `place` says where the strip's queries and keys lie within their ranks. `mask_of` gives the mask
// for some of those keys.
void add_strip(std::vector<Tile>& tiles, const Tile& place, const StripSummary& summary,
               int64_t side, Range diagonal, const std::function<at::Tensor(Range)>& mask_of) {
  const int64_t count = summary.by_any.numel();
  const std::span<const uint8_t> by_any(summary.by_any.const_data_ptr<uint8_t>(), count);
  const std::span<const uint8_t> by_all(summary.by_all.const_data_ptr<uint8_t>(), count);
  bool extends_last = false;
  for (int64_t first = 0; first < count; first += side) {
    const Range keys{first, std::min(first + side, count)};
    const bool is_whole = std::ranges::count(by_all.subspan(first, keys.size()), 0) == 0;
    if (std::exchange(extends_last, is_whole) && is_whole) {
      tiles.back().keys.end += keys.size();
    } else if (std::ranges::count(by_any.subspan(first, keys.size()), 0) < keys.size()) {
      Tile& tile = tiles.emplace_back(Tile{place.queries, moved_by(keys, place.keys.begin)});
      if (is_whole) continue;
      tile.is_causal = keys == diagonal && summary.is_causal_within;
      if (!tile.is_causal) tile.mask = mask_of(keys).clone(at::MemoryFormat::Contiguous);
    }
  }
}

// Calls `visit(run, its place among the runs)` for each run that is not empty.
template <typename Visit>
void for_each_run(const std::vector<Range>& runs, const Visit& visit) {
  int64_t before = 0;
  for (const Range run : runs) {
    if (run.size() > 0) visit(run, Range{before, before + run.size()});
    before += run.size();
  }
}

}  // namespace

at::Tensor AttentionMask::block(Range rows, Range queries, Range keys, c10::Device device) const {
  const Shape shape{1, 1, queries.size(), keys.size()};
  const auto options = at::dtype(at::kBool).device(device);
  if (!block_ || element_count(shape) == 0) {
    const at::Tensor all = at::ones(shape, options);
    return is_causal_ ? all.tril_(queries.begin - keys.begin) : all;
  }
  const at::Tensor given = block_(queries, keys).to(device);
  TORCH_CHECK(given.scalar_type() == at::kBool && given.dim() == 4 &&
                  given.sizes().slice(1) == at::IntArrayRef(shape).slice(1),
              "expected a block of the attention mask to hold booleans of shape ", shape, ", not ",
              given.sizes());
  // Rows that are alike are kept once.
  if (given.size(0) == 1 || given.stride(0) == 0) return given.slice(0, 0, 1);
  return given.slice(0, rows.begin, rows.end);
}

void AttentionMask::add_tiles(std::vector<Tile>& tiles, const Tile& tile, Range queries,
                              Range keys) const {
  // Runs are either the same or apart.
  if (is_causal_ && keys.begin >= queries.end) return;
  const bool is_diagonal = is_causal_ && keys == queries;
  const bool extends_last = !is_diagonal && !tiles.empty() && !tiles.back().is_causal &&
                            tiles.back().queries == tile.queries &&
                            tiles.back().keys.end == tile.keys.begin;
  if (extends_last) {
    tiles.back().keys.end = tile.keys.end;
  } else {
    tiles.push_back({tile.queries, tile.keys, is_diagonal});
  }
}

void AttentionMask::add_masked_tiles(std::vector<Tile>& tiles, const Tile& place,
                                     const Strip& strip) const {
  const Range diagonal = moved_by(strip.queries, -strip.keys.begin);
  const auto mask_of = [&](Range part) {
    return block(strip.rows, strip.queries, moved_by(part, strip.keys.begin), strip.device);
  };
  if (spans_) {
    add_strip(tiles, place, summary_of(*spans_, strip.rows, strip.queries, strip.keys), strip.side,
              diagonal, mask_of);
    return;
  }
  const at::Tensor whole = mask_of({0, strip.keys.size()});
  add_strip(tiles, place, summary_of(whole, diagonal), strip.side, diagonal,
            [&](Range part) { return whole.slice(3, part.begin, part.end); });
}

std::shared_ptr<const Tiling> AttentionMask::tiling(Range rows, const std::vector<Range>& queries,
                                                    const std::vector<std::vector<Range>>& keys,
                                                    c10::Device device) {
  Shape name{rows.begin, rows.end};
  int64_t length = 0;
  for (const Range run : queries) name.insert(name.end(), {run.begin, run.end});
  for (const std::vector<Range>& runs : keys) {
    for (const Range run : runs) name.insert(name.end(), {run.begin, run.end});
    length = std::max(length, runs.back().end);
  }
  if (const auto known = tilings_.find(name); known != tilings_.end()) return known->second;

  const int64_t side = tile_side(length);
  const auto tiling = std::make_shared<Tiling>(keys.size());
  for (size_t source = 0; source < keys.size() && rows.size() > 0; ++source) {
    std::vector<Tile>& tiles = (*tiling)[source];
    for_each_run(queries, [&](Range query_run, Range query_place) {
      for_each_run(keys[source], [&](Range key_run, Range key_place) {
        if (!block_) add_tiles(tiles, {query_place, key_place}, query_run, key_run);
        for (int64_t first = 0; block_ && first < query_run.size(); first += side) {
          const Range within{first, std::min(first + side, query_run.size())};
          add_masked_tiles(tiles, {moved_by(within, query_place.begin), key_place},
                           {rows, moved_by(within, query_run.begin), key_run, side, device});
        }
      });
    });
  }
  return tilings_[name] = tiling;
}

}  // namespace shardwright
