#include "shardwright/core/estimate/kernel.h"

#include <algorithm>

namespace shardwright {

double stream_seconds(double bytes, const Device& device) {
  const double cached = std::min(bytes, device.cache_bytes);
  return cached / device.cache_bytes_per_second + (bytes - cached) / device.memory_bytes_per_second;
}

double device_seconds(const Kernel& kernel, double rows, const Device& device) {
  const double launches = kernel.launch_count * device.seconds_per_kernel;
  const double bytes = kernel.bytes.at(rows);
  const double streaming = stream_seconds(bytes, device);
  if (kernel.kind == Kernel::Kind::kStream) return launches + streaming;

  // Doubles run at half the rate of floats.
  const double rate =
      kernel.element_size <= 2
          ? device.bf16_flops_per_second * (kernel.element_size == 1 ? device.fp8_speedup : 1)
          : device.fp32_flops_per_second * 4 / kernel.element_size;
  double arithmetic = kernel.flops.at(rows) / rate;
  if (kernel.kind == Kernel::Kind::kAttention) {
    // Only the blocks that lie wholly above the diagonal are skipped.
    if (kernel.causal_length > 0)
      arithmetic *= (1 + std::min(1.0, device.attention_block / kernel.causal_length)) / 2;
    return launches + std::max(arithmetic / device.attention_efficiency, streaming);
  }
  // A result too small to fill one wave is split along its sums instead.
  constexpr double kMostIdle = 2;
  const double elements = std::max(kernel.elements.at(rows), 1.0);
  arithmetic *= 1 + std::min(device.wave_elements / 2 / elements, kMostIdle);
  return launches + std::max(arithmetic + bytes / device.product_bytes_per_second, streaming);
}

AxisPlace AxisPlace::among(const Parts& parts) const {
  int least = size;
  for (const AxisPart& part : parts) least = std::min(least, part.stride);
  return {position_count(parts), least * stride, job_size};
}

Cost cost_per_byte(StepKind kind, const Reach& reach, const Network& network) {
  if (kind == StepKind::kAllGather || kind == StepKind::kReduceScatter)
    return gather_cost(reach, network);
  if (kind != StepKind::kAllReduce) return all_to_all_cost(reach, network);
  const Cost half = gather_cost(reach, network);
  return {half.latency_seconds, 2 * half.transfer_seconds};
}

double collective_seconds(const Collective& collective, double rows, const AxisPlace& axis,
                          const Network& network) {
  return cost_per_byte(collective.kind, axis.among(collective.parts).reach(network), network)
      .seconds(collective.bytes.at(rows));
}

}  // namespace shardwright
