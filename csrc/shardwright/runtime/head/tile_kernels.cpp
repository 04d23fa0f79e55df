#include "shardwright/runtime/head/tile_kernels.h"

#include <ATen/Functions.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "shardwright/core/loss/exponentials.h"

namespace shardwright {
namespace {

// A recording would miss the loops.
bool has_own_loops(const at::Tensor& scores, const at::Tensor& column) {
  return scores.is_cpu() && scores.is_contiguous() && column.scalar_type() == at::kFloat &&
         (scores.scalar_type() == at::kFloat || scores.scalar_type() == at::kBFloat16) &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

template <typename Function>
void for_each_row(const at::Tensor& scores, const Function& function) {
  const int64_t width = scores.size(1);
  const auto run = [&](const auto* first) {
    at::parallel_for(0, scores.size(0), 1, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        function(row, std::span(first + row * width, width));
    });
  };
  scores.scalar_type() == at::kFloat ? run(scores.const_data_ptr<float>())
                                     : run(static_cast<const uint16_t*>(scores.const_data_ptr()));
}

}  // namespace

at::Tensor row_peaks(const at::Tensor& scores, const at::Tensor& least) {
  if (!has_own_loops(scores, least)) return at::maximum(least, scores.amax(1, true));
  at::Tensor peaks = least.clone(at::MemoryFormat::Contiguous);
  float* const own = peaks.data_ptr<float>();
  for_each_row(scores, [&](int64_t row, auto values) { own[row] = peak_of(values, own[row]); });
  return peaks;
}

at::Tensor exponentials(const at::Tensor& scores, const at::Tensor& peak,
                        const at::Tensor& factor) {
  if (!has_own_loops(scores, peak)) {
    const at::Tensor terms = (scores - peak).exp_();
    return factor.defined() ? terms.mul_(factor) : terms;
  }
  at::Tensor terms = at::empty(scores.sizes(), peak.options());
  float* const target = terms.data_ptr<float>();
  const auto peaks = peak.accessor<float, 2>();
  const at::Tensor factors = factor.defined() ? factor : at::ones_like(peak);
  const auto by_row = factors.accessor<float, 2>();
  for_each_row(scores, [&](int64_t row, auto values) {
    write_exponentials(values, peaks[row][0], by_row[row][0], target + row * values.size());
  });
  return terms;
}

}  // namespace shardwright
