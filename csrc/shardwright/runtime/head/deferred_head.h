#pragma once

#include "shardwright/runtime/comm/device_mesh.h"
#include "shardwright/runtime/head/head_tiles.h"

namespace shardwright {

// Does `linear`, but leaves its result uncomputed where the layouts allow; see deferred_scores.h.
// Plain operands count as replicated over `mesh`. `most_rows` and `compiler` are for `HeadTiles`.
at::Tensor deferred_linear(const at::Tensor& hidden, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias, const DeviceMesh& mesh,
                           int64_t most_rows, const TileCompiler& compiler);

}  // namespace shardwright
