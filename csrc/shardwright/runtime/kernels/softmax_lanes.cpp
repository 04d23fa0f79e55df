#include "shardwright/runtime/kernels/softmax_lanes.h"

#include <ATen/Functions.h>

#include <array>
#include <cmath>

namespace shardwright {
namespace {

// Asks PyTorch's kernel: terms too small to change 1 vanish exactly if they all share the peak's
// lane.
int64_t measure_lane_count() {
  constexpr int64_t kClasses = 1024;
  constexpr double kNegligibleScore = -18;
  for (int64_t lanes = 4; lanes <= kLaneCount; lanes *= 2) {
    const at::Tensor scores = at::full({kClasses}, -INFINITY, at::kFloat);
    scores.slice(0, lanes, kClasses, lanes).fill_(kNegligibleScore);
    scores[0].zero_();
    if (scores.log_softmax(0)[0].item<float>() == 0) return lanes;
  }
  return 0;
}

template <int64_t kLanes>
void add_row_to_lanes(float* lanes, const float* terms, int64_t count, int64_t first_class) {
  int64_t index = 0;
  for (; index < count && (first_class + index) % kLanes != 0; ++index)
    lanes[(first_class + index) % kLanes] += terms[index];
  std::array<float, kLanes> sums{};
  std::copy_n(lanes, kLanes, sums.begin());
  for (; index + kLanes <= count; index += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += terms[index + lane];
  }
  std::ranges::copy(sums, lanes);
  for (int64_t lane = 0; index + lane < count; ++lane) lanes[lane] += terms[index + lane];
}

}  // namespace

int64_t cpu_lane_count() {
  static const int64_t count = measure_lane_count();
  return count;
}

void add_to_lanes(const at::Tensor& lanes, const at::Tensor& terms, int64_t first_class,
                  int64_t lane_count) {
  if (lane_count == 0) {
    lanes.select(1, 0).add_(terms.sum(1).view({terms.size(0), 1}));
    return;
  }
  auto* add_row = add_row_to_lanes<1>;
  if (lane_count == 4) add_row = add_row_to_lanes<4>;
  if (lane_count == kLaneCount / 2) add_row = add_row_to_lanes<kLaneCount / 2>;
  if (lane_count == kLaneCount) add_row = add_row_to_lanes<kLaneCount>;
  const int64_t count = terms.size(1);
  for (int64_t row = 0; row < terms.size(0); ++row) {
    add_row(lanes.data_ptr<float>() + row * kLaneCount, terms.const_data_ptr<float>() + row * count,
            count, first_class);
  }
}

}  // namespace shardwright
