#pragma once

#include "shardwright/core/estimate/trace.h"
#include "shardwright/core/search/choices.h"

namespace shardwright {

// What the rest of a job means for the splitting of one replica's operators. Prices are for one
// micro-batch.
struct Pricing {
  const Cluster& cluster;
  AxisPlace axis;
  double rows = 1;
  double micro_batch_count = 1;
  // What a rank holds for each byte of its shard of a trained weight, and of a kept activation.
  double state_per_byte = 4;
  double kept_per_byte = 1;
  // What such a byte of weights costs a step in updates and in sums over the replicas.
  double seconds_per_weight_byte = 0;

  double seconds_of(const std::vector<Kernel>& kernels) const;
  double seconds_of(const std::vector<Collective>& collectives) const;
  // `pending` are the parts over which its gradient is summed, once in a step.
  Price parameter_price(const Graph::Value& parameter, const Layout& layout,
                        const Parts& pending) const;
  Price price_of(const Usage& usage, const TensorPlan& plan, const Trace& trace) const;
};

}  // namespace shardwright
