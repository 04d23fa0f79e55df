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
void add_in_lanes(std::array<float, kLanes>& lanes, const float* terms, int64_t count,
                  int64_t first_class, float scale) {
  int64_t index = 0;
  for (; index < count && (first_class + index) % kLanes != 0; ++index) {
    lanes[(first_class + index) % kLanes] += terms[index] * scale;
  }
  std::array<float, kLanes> sums = lanes;
  for (; index + kLanes <= count; index += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += terms[index + lane] * scale;
  }
  lanes = sums;
  for (int64_t lane = 0; index + lane < count; ++lane) lanes[lane] += terms[index + lane] * scale;
}

template <int64_t kLanes>
at::Tensor continue_in(const at::Tensor& terms, int64_t first_class, const at::Tensor& scale,
                       const at::Tensor& carried) {
  const int64_t count = terms.size(1);
  at::Tensor added = at::empty_like(scale);
  for (int64_t row = 0; row < terms.size(0); ++row) {
    std::array<float, kLanes> before{};
    for (int64_t lane = 0; lane < kLaneCount; ++lane) {
      before[lane % kLanes] += carried.const_data_ptr<float>()[row * kLaneCount + lane];
    }
    std::array<float, kLanes> after = before;
    add_in_lanes<kLanes>(after, terms.const_data_ptr<float>() + row * count, count, first_class,
                         scale.const_data_ptr<float>()[row]);
    float& sum = added.data_ptr<float>()[row] = 0;
    for (int64_t lane = 0; lane < kLanes; ++lane) sum += after[lane] - before[lane];
  }
  return added;
}

}  // namespace

at::Tensor sum_by_lane(const at::Tensor& terms, int64_t first_class) {
  const int64_t count = terms.size(1);
  at::Tensor sums = at::empty({terms.size(0), kLaneCount, 1}, terms.options());
  for (int64_t row = 0; row < terms.size(0); ++row) {
    std::array<float, kLaneCount> lanes{};
    add_in_lanes<kLaneCount>(lanes, terms.const_data_ptr<float>() + row * count, count, first_class,
                             1);
    std::ranges::copy(lanes, sums.data_ptr<float>() + row * kLaneCount);
  }
  return sums;
}

at::Tensor continue_lanes(const at::Tensor& terms, int64_t first_class, const at::Tensor& scale,
                          const at::Tensor& carried) {
  static const int64_t lane_count = measure_lane_count();
  switch (lane_count) {
    case 4:
      return continue_in<4>(terms, first_class, scale, carried);
    case kLaneCount / 2:
      return continue_in<kLaneCount / 2>(terms, first_class, scale, carried);
    case kLaneCount:
      return continue_in<kLaneCount>(terms, first_class, scale, carried);
    default:
      // This PyTorch does not lose the terms.
      return terms.sum(1, true).mul_(scale);
  }
}

}  // namespace shardwright
