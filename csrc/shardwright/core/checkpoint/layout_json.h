#pragma once

#include "shardwright/core/checkpoint/json.h"
#include "shardwright/core/layout/layout.h"

namespace shardwright {

// Spells a layout that has nothing pending. Equal sizes are counted and not listed, so the text
// does not grow with the mesh.
Json layout_to_json(const Layout& layout);

// Reads that back, and fails unless it is a layout of `shape` on a mesh of `mesh_shape`.
LayoutRef layout_from_json(const Json& json, const Shape& shape,
                           const std::vector<int>& mesh_shape);

// Reads a mesh's shape or its ranks.
std::vector<int> ints_in(const Json& json);

}  // namespace shardwright
