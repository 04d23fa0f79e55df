#include "shardwright/core/sharding/fusion.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {

Fusion fusion_along(const std::string& axis, const std::string& main_axis,
                    const Settings& settings) {
  const auto list_in = [&](const char* name) {
    ListsByAxis lists = settings.value_or(name, ListsByAxis{});
    return lists.contains(axis) || axis != main_axis ? lists[axis] : lists[""];
  };
  Fusion fusion{settings.value_or("enable_all_reduce_fusion", true),
                list_in("all_reduce_fusion_config"), list_in("all_reduce_fusion_split_sizes")};
  const std::array ways{!fusion.is_enabled, !fusion.last_positions.empty(),
                        !fusion.percentages.empty()};
  if (std::ranges::count(ways, true) > 1) {
    fail(
        "all_reduce_fusion_config, all_reduce_fusion_split_sizes and "
        "enable_all_reduce_fusion=False each decide the buckets of '",
        axis, "'; set only one");
  }
  return fusion;
}

std::vector<int> assign_buckets(const Fusion& fusion, const Shape& bytes) {
  std::vector<int> buckets(bytes.size());
  if (!fusion.is_enabled) {
    std::iota(buckets.begin(), buckets.end(), 0);
    return buckets;
  }
  if (fusion.last_positions.empty() && fusion.percentages.empty()) return {};
  if (!fusion.last_positions.empty() &&
      fusion.last_positions.back() >= static_cast<double>(bytes.size())) {
    fail("all_reduce_fusion_config has the position ", fusion.last_positions.back(),
         ", but the model has ", bytes.size(), " trainable parameters, counted from 0");
  }
  std::vector<double> ends = fusion.percentages;
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  const auto total = static_cast<double>(std::reduce(bytes.begin(), bytes.end()));
  double before = 0;
  for (size_t index = 0; index < bytes.size(); ++index) {
    // A gradient goes where its middle lies.
    const double middle = 100 * (before + static_cast<double>(bytes[index]) / 2) / total;
    const std::vector<double>& limits = ends.empty() ? fusion.last_positions : ends;
    const double place = ends.empty() ? static_cast<double>(index) : middle;
    buckets[index] = static_cast<int>(std::ranges::lower_bound(limits, place) - limits.begin());
    before += static_cast<double>(bytes[index]);
  }
  return buckets;
}

}  // namespace shardwright
