#pragma once

#include "shardwright/core/estimate/trace.h"
#include "shardwright/core/planner/arrangement.h"

// What cp and ep add to a trace, which knows of tp alone.
//
// Under cp, a rank does the traced work for its share of a micro-batch's rows, however small, and
// attention exchanges data. Under ep, it has a share of the experts, and tokens travel to them.

namespace shardwright {

// What one pass of one micro-batch is made of.
struct Effort {
  double operator_count = 0;
  double device_seconds = 0;
  // All that the computation waits for, and what of it is due to cp and to ep.
  double network_seconds = 0;
  double collective_count = 0;
  double context_seconds = 0;
  double expert_seconds = 0;

  Effort& operator+=(const Effort& other);
};

// Messages of one size in one pass of a node.
struct Traffic {
  enum class Among : uint8_t { kContext, kRing, kExperts };

  Among among = Among::kContext;
  Work pass = Work::kForward;
  // The larger of a rank's input and output.
  double bytes = 0;
  int count = 1;
  // How many of them no computation can hide.
  double bare_count = 1;
};

// It borrows all that it is given.
class Spreading {
 public:
  Spreading(const Usage& usage, const Trace& trace, const Arrangement& arrangement,
            const Cluster& cluster);

  // Of a micro-batch with so many.
  double own_rows(double rows) const { return rows / arrangement_.degrees.cp; }
  // Of what does not grow with the rows in a node, such as its weights' gradients.
  double own_share(int node) const;
  bool attends_in_context(int node) const;

  // The rest take `own_rows`. Experts are taken to be chosen equally often.
  std::vector<Traffic> traffic_of(int node, double rows) const;
  // With its kernels and its traffic, for the forward pass or for its operands' gradients.
  Effort effort_of(int node, Work pass, double rows) const;
  // Beyond what the trace has.
  double kept_bytes(int node, double rows) const;
  double scratch_bytes(int node, double rows) const;

 private:
  struct Attention {
    // Of the busiest rank in one round.
    double query_bytes = 0;
    double key_bytes = 0;
    double result_bytes = 0;
    int rounds = 1;
    int key_rounds = 1;
    // Its work over an even share.
    double imbalance = 1;
    int element_size = 4;
  };

  Attention attention_at(int node, double rows) const;
  bool routes_tokens(int node) const;
  double seconds_of(const Traffic& traffic) const;

  const Usage& usage_;
  const Trace& trace_;
  const Arrangement& arrangement_;
  const Cluster& cluster_;
};

}  // namespace shardwright
