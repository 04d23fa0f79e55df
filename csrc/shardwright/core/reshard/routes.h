#pragma once

#include <vector>

#include "shardwright/core/layout/footprint.h"
#include "shardwright/core/reshard/step.h"

namespace shardwright {

// One message of a step, as its sender or its receiver sees it.
struct Transfer {
  int peer = 0;
  int64_t count = 0;
  // Messages of one sender with the same number have the same content, and are packed once.
  int piece = 0;
  // In the order in which the message holds them. Sources and targets are windows of the shards.
  std::vector<Overlap> overlaps;
};

// One rank's work in a step. The lists ascend by peer, and leave out empty messages.
struct RankRoutes {
  // Ascending. Empty for a rank that is not on the step's meshes.
  std::vector<int> members;
  std::vector<Overlap> kept;
  std::vector<Transfer> sent;
  // In a reduce-scatter each member sends what `kept` describes, so this stays empty.
  std::vector<Transfer> received;
};

// Who sends what to whom in a step. Footprints are worked out once, when they are first needed.
class Routes {
 public:
  explicit Routes(const Step& step);

  // Without `with_overlaps` there are only counts, which is enough for a price.
  RankRoutes of(int rank, bool with_overlaps = true);

 private:
  // The shards of one layout, by their position in its split.
  struct Side {
    Side(const Layout& side_layout, const Mesh& side_mesh);
    const Footprint& footprint(int position);

    const Layout& layout;
    const Mesh& mesh;
    std::vector<std::optional<Footprint>> footprints;
  };
  // The positions of a rank's two shards, its own replica of the source, and the one that supplies
  // it. Each is -1 if the rank is not on that mesh.
  struct Place {
    int source = -1;
    int target = -1;
    int replica = -1;
    int supplying_replica = -1;
  };

  std::vector<int> members_with(int rank) const;
  Place place_of(int rank) const;
  void add_transfer(std::vector<Transfer>& transfers, int peer, const Place& sender,
                    const Place& receiver, bool with_overlaps);

  const Step& step_;
  Side source_;
  Side target_;
  Parts replica_parts_;
  Parts gone_parts_;
  // Those of the last group asked about. Large groups are asked about several times.
  std::vector<int> members_;
  std::vector<Place> places_;
};

}  // namespace shardwright
