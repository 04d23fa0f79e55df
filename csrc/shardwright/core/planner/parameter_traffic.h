#pragma once

#include "shardwright/core/planner/collective_list.h"
#include "shardwright/core/planner/outline.h"
#include "shardwright/core/settings/settings.h"
#include "shardwright/core/sharding/buckets.h"

namespace shardwright {

// Adds the collectives that move one rank's parameters and their gradients to a list. It lays out
// flat buffers and buckets with the runtime's own functions, and borrows all that it is given.
class ParameterTraffic {
 public:
  ParameterTraffic(const Usage& usage, const JobRequest& request, const Estimate& estimate,
                   const Holdings& holdings, CollectiveList& list);

  const StepOutline& outline() const { return outline_.step; }

  void add_visits(const Visits& visits);
  // Sums what tp leaves pending in a gradient, which a unit does as soon as it arrives.
  void add_arrival(int parameter, const Parts& pending, int64_t count);
  // `arrivals` are the parameters that got a gradient, in order, with the parts that it is pending
  // over.
  using Arrivals = std::vector<std::pair<int, Parts>>;
  void add_sums(const Arrivals& arrivals, const Settings& settings);
  // Sends weights from the first stage that holds them to the others, or their gradients back.
  void add_ties(bool of_gradients);

 private:
  struct FlatUnit {
    Parts shards;
    Parts replicas;
    double element_count = 0;
    double own_count = 0;
    bool is_reduced = false;
  };

  LayoutRef computed_layout(int parameter) const;
  std::vector<LayoutRef> flattened(const std::vector<int>& parameters) const;
  LayoutRef stored_layout(int parameter, int place) const;
  // `size` is one of the request's, or zero for the size that the model computes with.
  int size_or_own(int size, int parameter) const;
  BucketSlot slot_for(int parameter, Parts parts, int label) const;
  void add_buckets(const std::vector<BucketSlot>& slots, int64_t first_bytes);

  const Usage& usage_;
  const JobRequest& request_;
  const Estimate& estimate_;
  const Holdings& holdings_;
  CollectiveList& list_;
  const Arrangement& arrangement_;
  int place_;
  int64_t alignment_;
  PlaceOutline outline_;
  std::vector<FlatUnit> units_;
};

}  // namespace shardwright
