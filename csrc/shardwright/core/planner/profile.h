#pragma once

#include "shardwright/core/estimate/trace.h"
#include "shardwright/core/pipeline/flow.h"
#include "shardwright/core/planner/request.h"
#include "shardwright/core/planner/spreading.h"

// Sums up a traced step by segment: a stage module, and the inter-module operators after it.

namespace shardwright {

// One way to split the operators over tp, and what a rank then does.
struct TensorSplit {
  // For people: "Megatron", "sequence parallel", "searched" and so on.
  std::string name;
  TensorPlan plan;
  Trace trace;
};

// A model's stage modules, and what crosses each cut between them.
struct StageModules {
  StageModules(const Usage& usage, std::set<std::string> own_paths, bool is_cut);

  // A model without stage modules is one segment.
  int segment_count() const { return std::max(flow.module_count(), 1); }
  Range nodes_of(int segment) const;

  std::set<std::string> paths;
  Flow flow;
  // By segment. Nothing where no stage can begin.
  std::vector<std::optional<std::vector<Port>>> ports;
};

struct SegmentWork {
  Effort forward;
  Effort input_gradient;
  Effort weight_gradient;
  Effort replay;
  double kept_bytes = 0;
  double kept_for_weights = 0;
  double peak_bytes = 0;
};

// This rank's shards of some parameters, in the type that the model computes with.
struct Weights {
  double count = 0;
  double elements = 0;
  double bytes = 0;
  double trained_elements = 0;
  double trained_bytes = 0;
  // Of gradients that are summed over tp, once in a step.
  double pending_bytes = 0;
  // What gathers do not carry, because they round to FP8.
  double spared_bytes = 0;
  // If they are experts', how many of those a layer has. They then count as before ep.
  int64_t expert_count = 0;
};

enum class Replay : uint8_t { kAsAsked, kSelective, kFull };

// Sorts a model's segments into kinds, and sums up the work of each. It borrows all that it is
// given.
class Profile {
 public:
  // Segments that do the same are priced once.
  struct Kind {
    int first_segment = 0;
    int count = 0;
    // Those that it is the first to read, and those that an earlier segment has read.
    Weights own;
    Weights shared;
    Weights experts;
    bool is_block = false;
    bool may_be_recomputed = false;
  };
  struct Member {
    int kind = 0;
    int shares_with = -1;
    // The calls in it that are recomputed whatever the memory.
    std::vector<int> asked;
    std::vector<int> parameters;
    // Over the cut before it.
    Amount sent_bytes;
  };

  Profile(const Usage& usage, const TensorSplit& split, const StageModules& modules,
          const JobRequest& request);

  const std::vector<Kind>& kinds() const { return kinds_; }
  const std::vector<Member>& segments() const { return segments_; }

  // Sums up the parameters of one flat buffer.
  Weights weights_of(const std::vector<int>& parameters) const;
  SegmentWork work_of(int segment, Replay replay, double rows,
                      const Arrangement& arrangement) const;
  // The nodes that run again in the backward pass.
  std::vector<Range> replayed_nodes(int segment, Replay replay) const;

 private:
  void add_weight(Weights& weights, int parameter) const;
  void find_asked_calls();
  void add_segment(int segment, std::vector<int>& first_reader, std::map<uint64_t, int>& known);
  std::vector<int> recomputed_calls(int segment, Replay replay) const;
  Range replayed_part(Range nodes) const;

  const Usage& usage_;
  const TensorSplit& split_;
  const StageModules& modules_;
  const JobRequest& request_;
  std::vector<Kind> kinds_;
  std::vector<Member> segments_;
};

}  // namespace shardwright
