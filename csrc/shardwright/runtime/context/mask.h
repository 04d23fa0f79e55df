#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "shardwright/core/shape.h"

namespace shardwright {

// Queries and keys that one call of a kernel takes. They count within what their ranks hold.
struct Tile {
  Range queries;
  Range keys;
  bool is_causal = false;
  // Booleans as (rows, 1, queries, keys), or undefined if nothing more is hidden.
  at::Tensor mask;
};

// By the place on the ring that the keys come from.
using Tiling = std::vector<std::vector<Tile>>;

// Says which keys each query sees. It is never held whole: a rank asks for its own queries, a strip
// at a time, and keeps only the tiles that are partly hidden.
class AttentionMask {
 public:
  // Gives booleans as (rows or 1, 1, queries, keys).
  using Block = std::function<at::Tensor(Range queries, Range keys)>;
  // Describes on the host a mask in which each query sees the live keys from some first one up to
  // itself. Its tiles are then found without reading the device. Tensors are (rows or 1, tokens).
  struct Spans {
    // They never decrease along a row.
    at::Tensor first_keys;
    at::Tensor live_keys;
    // Under a window, the most earlier keys that a query sees.
    std::optional<int64_t> reach;
  };

  explicit AttentionMask(bool is_causal) : is_causal_(is_causal) {}
  AttentionMask(Block block, std::optional<Spans> spans)
      : block_(std::move(block)), spans_(std::move(spans)) {}

  bool hides_nothing() const { return !is_causal_ && !block_; }
  std::optional<int64_t> reach() const { return spans_ ? spans_->reach : std::nullopt; }
  // Returns a block of the mask, as `Block` gives it, for some rows of the batch.
  at::Tensor block(Range rows, Range queries, Range keys, c10::Device device) const;

  // Cuts the mask into tiles. `queries` are this rank's runs of tokens, and `keys` those of each
  // place on the ring. Layers that share a mask share its tiling.
  std::shared_ptr<const Tiling> tiling(Range rows, const std::vector<Range>& queries,
                                       const std::vector<std::vector<Range>>& keys,
                                       c10::Device device);

 private:
  // `tile` has the runs' places within their ranks.
  void add_tiles(std::vector<Tile>& tiles, const Tile& tile, Range queries, Range keys) const;
  // Some queries against a whole run of keys, which are cut into tiles of `side`.
  struct Strip {
    Range rows;
    Range queries;
    Range keys;
    int64_t side;
    c10::Device device;
  };
  void add_masked_tiles(std::vector<Tile>& tiles, const Tile& place, const Strip& strip) const;

  bool is_causal_ = false;
  Block block_;
  std::optional<Spans> spans_;
  std::map<Shape, std::shared_ptr<const Tiling>> tilings_;
};

}  // namespace shardwright
