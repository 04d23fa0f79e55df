#pragma once

#include "shardwright/core/cost/cluster.h"
#include "shardwright/core/reshard/step.h"
#include "shardwright/core/schedule/schedule.h"

// The kernels and collectives that a step is made of, for a micro-batch of any size, and their
// time.

namespace shardwright {

// A size that may grow with the rows of a micro-batch.
struct Amount {
  double fixed = 0;
  double per_row = 0;

  double at(double rows) const { return fixed + per_row * rows; }
  Amount& operator+=(const Amount& other) { return *this = *this + other; }
  Amount operator+(const Amount& other) const {
    return {fixed + other.fixed, per_row + other.per_row};
  }
  Amount operator*(double factor) const { return {fixed * factor, per_row * factor}; }
};

struct Kernel {
  enum class Kind : uint8_t { kStream, kProduct, kAttention };

  Kind kind = Kind::kStream;
  // kForward, kInputGradient, or kWeightGradient for what a pipeline may put off.
  Work pass = Work::kForward;
  // What the host dispatches, and what the device starts. A view is only the first.
  double operator_count = 1;
  double launch_count = 1;
  Amount bytes;
  Amount flops;
  // Of a product's result.
  Amount elements;
  int element_size = 4;
  // Of causal attention, or zero.
  double causal_length = 0;
};

double device_seconds(const Kernel& kernel, double rows, const Device& device);
// To read and write this much memory in all.
double stream_seconds(double bytes, const Device& device);

// A collective among the ranks along some parts of the tensor-parallel axis.
struct Collective {
  StepKind kind = StepKind::kAllReduce;
  Work pass = Work::kForward;
  Parts parts;
  // The larger of a rank's input and output.
  Amount bytes;
  // The value that it moves, or whose gradient. One that a kernel starts itself has -1.
  int value = -1;
  // Whether a micro-batch of one row does without it.
  bool needs_several_rows = false;
};

// How the ranks of one axis lie in a job.
struct AxisPlace {
  int size = 1;
  int stride = 1;
  int job_size = 1;

  // The ranks along some parts of it.
  AxisPlace among(const Parts& parts) const;
  Reach reach(const Network& network) const { return reach_of(size, stride, job_size, network); }
};

// The network's time alone.
Cost cost_per_byte(StepKind kind, const Reach& reach, const Network& network);
double collective_seconds(const Collective& collective, double rows, const AxisPlace& axis,
                          const Network& network);

}  // namespace shardwright
