#include "shardwright/core/planner/parameter_traffic.h"

#include <algorithm>
#include <ranges>

#include "shardwright/core/sharding/flat.h"
#include "shardwright/core/sharding/fusion.h"

namespace shardwright {

ParameterTraffic::ParameterTraffic(const Usage& usage, const JobRequest& request,
                                   const Estimate& estimate, const Holdings& holdings,
                                   CollectiveList& list)
    : usage_(usage),
      request_(request),
      estimate_(estimate),
      holdings_(holdings),
      list_(list),
      arrangement_(estimate.candidate.arrangement),
      place_(arrangement_.position_of(list.rank(), Axis::kPipeline)),
      alignment_(flat_alignment(request.cluster.device.is_accelerator())),
      outline_(outline_of(usage, estimate, holdings, place_)) {
  for (const std::vector<int>& parameters : outline_.units) {
    const std::vector<LayoutRef> layouts = flattened(parameters);
    const Shape bounds = lay_out_flat(layouts, list.coordinate(), alignment_).bounds;
    const Parts shards = simplified({layouts[0]->ragged().value_or(Ragged{}).part});
    const int own = position_in(shards, list.coordinate());
    units_.push_back(
        {shards, required(without({list.mesh().whole_axis(0)}, layouts[0]->split_parts())),
         static_cast<double>(bounds.back()), static_cast<double>(bounds[own + 1] - bounds[own])});
  }
}

LayoutRef ParameterTraffic::computed_layout(int parameter) const {
  const LayoutRef& layout = estimate_.candidate.split->plan.parameters[parameter];
  if (!usage_.values[parameter].is_expert) return layout;
  std::vector<DimLayout> dims = layout->dims();
  dims[0] = split_further(dims[0], arrangement_.degrees.expert_parts());
  return Layout::make(std::move(dims));
}

std::vector<LayoutRef> ParameterTraffic::flattened(const std::vector<int>& parameters) const {
  std::vector<LayoutRef> layouts(parameters.size());
  std::ranges::transform(parameters, layouts.begin(),
                         [&](int parameter) { return computed_layout(parameter); });
  if (!can_be_cut(layouts[0]->shape())) return layouts;
  return flatten_over(layouts, {0, arrangement_.degrees.shard_count(), 1}, alignment_);
}

LayoutRef ParameterTraffic::stored_layout(int parameter, int place) const {
  for (const std::vector<int>& unit : outline_of(usage_, estimate_, holdings_, place).units) {
    if (const auto found = std::ranges::find(unit, parameter); found != unit.end())
      return flattened(unit)[found - unit.begin()];
  }
  return computed_layout(parameter);
}

int ParameterTraffic::size_or_own(int size, int parameter) const {
  return size > 0 ? size : usage_.graph.values[parameter].type.element_size;
}

void ParameterTraffic::add_visits(const Visits& visits) {
  for (const Visit& visit : visits) {
    for (const int unit : visit.gathered) {
      list_.add("all_gather", units_[unit].shards,
                units_[unit].element_count * size_or_own(0, outline_.units[unit][0]), "fsdp");
    }
    for (const int unit : visit.reduced) {
      const int size = size_or_own(request_.summed_size, outline_.units[unit][0]);
      list_.add("reduce_scatter", units_[unit].shards, units_[unit].element_count * size, "fsdp");
      units_[unit].is_reduced = true;
    }
  }
}

void ParameterTraffic::add_arrival(int parameter, const Parts& pending, int64_t count) {
  if (units_.empty()) return;
  const int64_t elements =
      element_count(computed_layout(parameter)->local_shape(list_.coordinate()));
  // The unit's own reduction adds up the ranks of cp.
  list_.add("all_reduce", required(without(pending, arrangement_.context().parts())),
            static_cast<double>(elements * size_or_own(0, parameter)), "tp", count);
}

BucketSlot ParameterTraffic::slot_for(int parameter, Parts parts, int label) const {
  const int size = std::max(request_.summed_size, size_or_own(0, parameter));
  return {std::move(parts), size, size,
          element_count(computed_layout(parameter)->local_shape(list_.coordinate())), label};
}

void ParameterTraffic::add_buckets(const std::vector<BucketSlot>& slots, int64_t first_bytes) {
  const char* const replicas = arrangement_.degrees.replica_count() > 1 ? "dp" : "cp";
  for (const BucketLayout& bucket : lay_out_buckets(slots, first_bytes, kBucketBytes, alignment_)) {
    const BucketSlot& first = slots[bucket.slots[0].first];
    list_.add("all_reduce", first.parts, static_cast<double>(bucket.size * first.element_size),
              overlap(first.parts, {list_.mesh().whole_axis(0)}) ? replicas : "tp");
  }
}

void ParameterTraffic::add_sums(const Arrivals& arrivals, const Settings& settings) {
  for (size_t unit = 0; unit < units_.size(); ++unit) {
    const int first = outline_.units[unit][0];
    const int size = std::max(size_or_own(request_.stored_size, first),
                              size_or_own(request_.summed_size, first));
    if (units_[unit].is_reduced)
      list_.add("all_reduce", units_[unit].replicas, units_[unit].own_count * size, "dp");
  }
  if (request_.is_sharded(arrangement_.degrees)) return;

  std::vector<int> trained;
  Shape bytes;
  for (const int parameter : outline_.parameters) {
    const Graph::Value& value = usage_.graph.values[parameter];
    if (!value.is_trained) continue;
    trained.push_back(parameter);
    bytes.push_back(element_count(value.type.shape) * value.type.element_size);
  }
  const Mesh& mesh = list_.mesh();
  const Parts data = simplified({mesh.whole_axis(0)});
  const auto labels_along = [&](const char* axis) {
    return assign_buckets(fusion_along(axis, main_fusion_axis(mesh), settings), bytes);
  };
  const std::array labels{labels_along("dp"), labels_along("tp")};
  const auto label_of = [&](int parameter, bool is_over_tp) {
    const std::vector<int>& own = labels[is_over_tp ? 1 : 0];
    return own.empty() ? -1 : own[std::ranges::lower_bound(trained, parameter) - trained.begin()];
  };
  const auto copies_of = [&](int parameter) {
    return required(without(data, computed_layout(parameter)->split_parts()));
  };
  // Without replicas, the ranks of cp are summed in the same buckets as those of tp.
  const bool has_replicas = arrangement_.degrees.replica_count() > 1;
  std::vector<BucketSlot> slots;
  for (const auto& [parameter, pending] : arrivals) {
    const Parts parts =
        required(without(pending, has_replicas ? data : computed_layout(parameter)->split_parts()));
    if (!parts.empty())
      slots.push_back(slot_for(parameter, parts, label_of(parameter, !overlap(parts, data))));
  }
  add_buckets(slots, kBucketBytes);
  if (!has_replicas) return;
  slots.clear();
  for (const int parameter : std::views::reverse(trained)) {
    slots.push_back(slot_for(parameter, copies_of(parameter), label_of(parameter, false)));
    slots.back().comes_last =
        !includes(computed_layout(parameter)->split_parts(), mesh.parts_besides(data));
  }
  add_buckets(slots, kFirstBucketBytes);
}

void ParameterTraffic::add_ties(bool of_gradients) {
  for (const int parameter : outline_.parameters) {
    if (of_gradients && !usage_.graph.values[parameter].is_trained) continue;
    std::vector<int> places;
    for (size_t stage = 0; stage < holdings_.by_stage.size(); ++stage) {
      const int place = estimate_.rank_of_stage[stage];
      if (holdings_.by_stage[stage].contains(parameter) && std::ranges::count(places, place) == 0)
        places.push_back(place);
    }
    for (size_t copy = 1; copy < places.size(); ++copy) {
      const int from = places[of_gradients ? copy : 0];
      const int to = places[of_gradients ? 0 : copy];
      if (from != place_ && to != place_) continue;
      const Mesh source = arrangement_.mesh_at(from);
      const Mesh target = arrangement_.mesh_at(to);
      for (const Step& step :
           plan_reshard(stored_layout(parameter, from), source, stored_layout(parameter, to),
                        target, dispatch_network(request_.cluster.network))) {
        const auto [members, count] = recorded_size(step, list_.rank());
        list_.add_among(to_string(step.kind), members,
                        static_cast<double>(count * size_or_own(request_.stored_size, parameter)),
                        "pp");
      }
    }
  }
}

}  // namespace shardwright
