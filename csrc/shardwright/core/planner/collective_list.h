#pragma once

#include "shardwright/core/layout/mesh.h"

namespace shardwright {

// One kind of record that `record_collectives` reports, and how often a step has it.
struct PricedCollective {
  std::string kind;
  std::vector<int> ranks;
  int64_t bytes = 0;
  int64_t count = 0;
  // The degree that calls for it.
  std::string degree;
};

// Counts one rank's collectives, and leaves out those that the runtime would not start.
class CollectiveList {
 public:
  // `mesh` has the ranks at the same place in the pipeline.
  CollectiveList(Mesh mesh, int rank);

  const Mesh& mesh() const { return mesh_; }
  const Coordinate& coordinate() const { return coordinate_; }
  int rank() const { return rank_; }

  // Among the ranks along some parts of the mesh, or among any ranks in the order given.
  void add(std::string_view kind, const Parts& parts, double bytes, const char* degree,
           int64_t count = 1);
  void add_among(std::string_view kind, const std::vector<int>& ranks, double bytes,
                 const char* degree, int64_t count = 1);

  std::vector<PricedCollective> take() && { return std::move(collectives_); }

 private:
  Mesh mesh_;
  int rank_;
  Coordinate coordinate_;
  std::vector<std::pair<Parts, std::vector<int>>> groups_;
  std::vector<PricedCollective> collectives_;
};

}  // namespace shardwright
