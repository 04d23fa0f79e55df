#pragma once

#include <array>
#include <string_view>

#include "shardwright/core/layout/dim_layout.h"

// What travels under cp for layers that read earlier tokens, other than by attending to all.
//
// A scan needs whole rows and treats its heads apart, so ranks trade their tokens for heads. A
// convolution, or attention within a window, needs only the edge of the earlier ranks' tokens.

namespace shardwright {

// A capture has one rank, so it marks each exchange by a node that hands its operand on. `tokens`
// is the operand's dimension of them.
namespace exchange {
// These two also have the dimension `heads`, or -1, and the layer's `groups` and `group_size`.
constexpr std::string_view kDealOutHeads = "shardwright::deal_out_heads";
constexpr std::string_view kCollectHeads = "shardwright::collect_heads";
// `reach` is how many earlier tokens each token reads.
constexpr std::string_view kFetchEdge = "shardwright::fetch_edge";
constexpr std::string_view kDropEdge = "shardwright::drop_edge";
// Its operand is an attention mask, which has such a `reach`.
constexpr std::string_view kWindow = "shardwright::window";
}  // namespace exchange

// Splits heads further over `parts`, and returns the splits of their groups and within a group.
// Heads of one group share some operands, so groups are cut only if that evens out the work.
std::array<DimLayout, 2> heads_dealt_out(const DimLayout& heads, int64_t groups,
                                         const Parts& parts);

// Whether ranks keep their queries under a window, and fetch the keys that those see. Under a
// wider one the first ranks would have far less work than the last.
inline bool is_narrow_window(int64_t reach, int64_t length) { return 2 * reach <= length; }

// A position's tokens, with up to `reach` before them. `bounds` are where each position's begin.
Range with_edge(const Shape& bounds, int position, int64_t reach);

// The larger of the tokens that a position sends and that it receives, when all fetch their edges.
int64_t edge_traffic(const Shape& bounds, int position, int64_t reach);

}  // namespace shardwright
