#include "shardwright/core/reshard/routes.h"

#include <algorithm>

namespace shardwright {

Routes::Side::Side(const Layout& side_layout, const Mesh& side_mesh)
    : layout(side_layout), mesh(side_mesh), footprints(position_count(layout.split_parts())) {}

const Footprint& Routes::Side::footprint(int position) {
  std::optional<Footprint>& known = footprints[position];
  if (known) return *known;
  Coordinate coordinate(mesh.axis_count());
  move_to(coordinate, layout.split_parts(), position);
  return known.emplace(footprint_of(layout, coordinate));
}

Routes::Routes(const Step& step)
    : step_(step),
      source_(*step.from, *step.from_mesh),
      target_(*step.to, *step.to_mesh),
      replica_parts_(source_.mesh.parts_besides(step.from->split_parts())) {
  if (step.senders.empty()) return;
  gone_parts_ = without(step.from->split_parts(), step.to->split_parts()).value_or(Parts{});
}

std::vector<int> Routes::members_with(int rank) const {
  const std::optional<Coordinate> coordinate = source_.mesh.coordinate_of(rank);
  if (!coordinate && !target_.mesh.index_of(rank)) return {};
  if (!step_.communicates()) return {rank};
  std::vector<int> members;
  if (coordinate && !step_.changes_mesh()) {
    members = source_.mesh.ranks_along(step_.parts, *coordinate);
  } else {
    members = source_.mesh.ranks();
    std::ranges::copy_if(target_.mesh.ranks(), std::back_inserter(members),
                         [&](int other) { return !source_.mesh.index_of(other); });
  }
  std::ranges::sort(members);
  return members;
}

Routes::Place Routes::place_of(int rank) const {
  std::optional<Coordinate> source = source_.mesh.coordinate_of(rank);
  Place place;
  if (source) {
    place.source = position_in(step_.from->split_parts(), *source);
    place.replica = place.supplying_replica = position_in(replica_parts_, *source);
  }
  if (source && !step_.changes_mesh()) {
    place.target = position_in(step_.to->split_parts(), *source);
    // Ranks that want the same piece differ in `gone_parts_`, and so ask different senders.
    const int turn = position_in(step_.senders, *source) * position_count(gone_parts_) +
                     position_in(gone_parts_, *source);
    move_to(*source, step_.senders, turn % position_count(step_.senders));
    place.supplying_replica = position_in(replica_parts_, *source);
  } else if (const std::optional<int> index = target_.mesh.index_of(rank)) {
    place.target = position_in(step_.to->split_parts(), target_.mesh.coordinate_at(*index));
    // Outsiders are dealt out over the replicas, so that no one of them does all the sending.
    const int64_t share = int64_t{*index} * position_count(replica_parts_) / target_.mesh.size();
    if (!source) place.supplying_replica = static_cast<int>(share);
  }
  return place;
}

void Routes::add_transfer(std::vector<Transfer>& transfers, int peer, const Place& sender,
                          const Place& receiver, bool with_overlaps) {
  if (sender.source < 0 || receiver.target < 0) return;
  const bool supplies =
      sender.source != receiver.source && sender.replica == receiver.supplying_replica;
  if (!supplies && !step_.reduces()) return;
  const Footprint& held = source_.footprint(sender.source);
  const Footprint& wanted = target_.footprint(receiver.target);
  const int64_t count = common_count(held, wanted);
  if (count == 0) return;
  transfers.push_back({peer, count, receiver.target,
                       with_overlaps ? intersect(held, wanted) : std::vector<Overlap>{}});
}

RankRoutes Routes::of(int rank, bool with_overlaps) {
  RankRoutes routes{members_with(rank)};
  if (step_.kind == StepKind::kAllReduce) return routes;
  const Place own = place_of(rank);
  if (own.source >= 0 && own.target >= 0 && with_overlaps) {
    routes.kept = intersect(source_.footprint(own.source), target_.footprint(own.target));
  }
  if (members_ != routes.members) {
    members_ = routes.members;
    places_.clear();
    for (const int member : members_) places_.push_back(place_of(member));
  }
  for (size_t index = 0; index < members_.size(); ++index) {
    const int peer = members_[index];
    if (peer == rank) continue;
    add_transfer(routes.sent, peer, own, places_[index], with_overlaps);
    if (!step_.reduces()) add_transfer(routes.received, peer, places_[index], own, with_overlaps);
  }
  return routes;
}

}  // namespace shardwright
