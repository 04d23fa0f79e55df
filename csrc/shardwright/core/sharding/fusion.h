#pragma once

#include <string>
#include <vector>

#include "shardwright/core/layout/mesh.h"
#include "shardwright/core/settings/settings.h"

namespace shardwright {

inline constexpr int32_t kBucketBytes = 25U << 20U;

// Which gradients share a collective. With nothing given, buckets fill up to a size.
struct Fusion {
  bool is_enabled = true;
  // Each bucket's last gradient, or else each bucket's percentage of the bytes. The rest is one
  // more.
  std::vector<double> last_positions;
  std::vector<double> percentages;
};

// `mesh` has the replicas and their ranks of cp on its first axis.
inline const char* main_fusion_axis(const Mesh& mesh) {
  return mesh.shape()[0] > 1 || mesh.size() == 1 ? "dp" : "tp";
}

// A list that names no axis is for `main_axis`.
Fusion fusion_along(const std::string& axis, const std::string& main_axis,
                    const Settings& settings);

// The bucket of each gradient, given their sizes in the order of the trainable parameters. Empty if
// buckets go by size. Fails for a position that no gradient has.
std::vector<int> assign_buckets(const Fusion& fusion, const Shape& bytes);

}  // namespace shardwright
