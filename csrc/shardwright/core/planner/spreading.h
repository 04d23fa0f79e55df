#pragma once

#include "shardwright/core/estimate/trace.h"
#include "shardwright/core/planner/arrangement.h"
#include "shardwright/core/planner/context_traffic.h"

// Adds the work of cp and ep to a trace of tp alone.
//
// Under cp, a rank does the traced work for its share of a micro-batch's rows, however small, and
// attention, scans and convolutions exchange data. Under ep, it has a share of the experts, and
// tokens travel to them.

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

  StepKind kind = StepKind::kAllToAll;
  Among among = Among::kContext;
  Work pass = Work::kForward;
  // The larger of a rank's input and output.
  double bytes = 0;
  int count = 1;
  // How many of them no computation can hide.
  double bare_count = 1;
  // Set if only some of those ranks take part.
  Parts parts;
};

// It prices the rank at `coordinate`, or else the busiest one, and borrows all that it is given.
class Spreading {
 public:
  Spreading(const Usage& usage, const Trace& trace, const Arrangement& arrangement,
            const Cluster& cluster, std::optional<Coordinate> coordinate = {});

  double share_of_tokens(const std::optional<Coordinate>& coordinate) const;
  // Returns the rows that the trace is priced at, for a micro-batch with so many.
  double own_rows(double rows) const { return rows * share_of_tokens(shards_.coordinate()); }
  // Returns the rank's share of what does not grow with the rows in a node, such as its weights.
  double own_share(int node) const;
  bool attends_in_context(int node) const;
  Parts parts_of(const Traffic& traffic) const;

  // The rest take the rows of a micro-batch. `routed_rows` adds up the `own_rows` of all ranks that
  // share experts with this one. Experts are taken to be chosen equally often.
  std::vector<Traffic> traffic_of(int node, double rows, double routed_rows) const;
  // With its kernels and its traffic, for the forward pass or for its operands' gradients.
  Effort effort_of(int node, Work pass, double rows) const;
  // Beyond what the trace has.
  double kept_bytes(int node, double rows) const;
  double scratch_bytes(int node, double rows) const;

 private:
  struct Attention {
    // By round, and then by way.
    std::vector<std::vector<Heads>> rounds;
    // Among the ranks of cp.
    int position = 0;
    // For one head and one token of each row. The keys include their values.
    double query_bytes = 0;
    double key_bytes = 0;
    double result_bytes = 0;
    // The tokens inside attention times the rank's query heads in all rounds, and its KV heads in
    // one.
    double query_count = 0;
    double key_count = 0;
    // Its work over an even share.
    double imbalance = 1;
    // Under a narrow window, the earlier tokens whose keys it fetches.
    std::optional<int64_t> edge;
  };

  int64_t key_heads_at(int node) const;
  Attention attention_at(int node, double rows) const;
  void add_attention_traffic(std::vector<Traffic>& all, int node, double rows) const;
  bool exchanges_tokens(int node) const;
  void add_marked_traffic(std::vector<Traffic>& all, int node, double rows) const;
  double routed_bytes(int node, double own_rows) const;
  bool routes_tokens(int node) const;
  double seconds_of(const Traffic& traffic) const;

  const Usage& usage_;
  const Trace& trace_;
  const Arrangement& arrangement_;
  const Cluster& cluster_;
  Shards shards_;
  ContextTraffic context_traffic_;
  // Under cp: the node that looks up the main input, and where each rank's tokens begin.
  int lookup_ = -1;
  Shape token_bounds_;
};

}  // namespace shardwright
