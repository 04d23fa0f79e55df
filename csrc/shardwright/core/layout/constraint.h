#pragma once

#include "shardwright/core/layout/layout.h"

namespace shardwright {

// Returns where a plan's constraint moves a tensor. A constraint speaks only of tp, so the splits
// over the mesh's first axis stay. The tokens of a rank of `context` may be cut further.
inline LayoutRef constrained_layout(const Layout& now, const Layout& wanted, const Mesh& mesh,
                                    const Parts& context) {
  std::vector<DimLayout> dims = wanted.dims();
  const Parts others = mesh.parts_besides({mesh.whole_axis(0)});
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    const DimLayout kept = split_before(now.dims()[dim], others);
    if (!is_split(kept)) continue;
    dims[dim] =
        overlap(kept.back().parts, context) ? split_further(kept, parts_of(dims[dim])) : kept;
  }
  return Layout::make(std::move(dims));
}

}  // namespace shardwright
