#pragma once

#include "shardwright/core/layout/layout.h"

// Layouts to pass through on the way to another. Each rank's shard under them lies within its shard
// under the layout that they are made from, so passing through takes no memory beyond that.

namespace shardwright {

// `current`, with as many of `target`'s splits as ranks can take by splitting further over
// `allowed`. The result has nothing pending.
LayoutRef split_toward(const Layout& current, const Layout& target, const Parts& allowed,
                       const Mesh& mesh);

// `layout` with each shard cut over `parts` too, as evenly as one dimension allows, and nothing
// pending. Null if no cut makes the shards smaller.
LayoutRef spread_over(const Layout& layout, const Parts& parts);

}  // namespace shardwright
