#include "shardwright/core/planner/describe.h"

#include <algorithm>
#include <cmath>
#include <list>

#include "shardwright/core/sharding/flat.h"

namespace shardwright {
namespace {

class Rehearsal {
 public:
  Rehearsal(const Usage& usage, const JobRequest& request, const Estimate& estimate, int rank)
      : usage_(usage),
        estimate_(estimate),
        candidate_(estimate.candidate),
        arrangement_(candidate_.arrangement),
        rank_(rank),
        coordinate_{0, arrangement_.position_of(rank, Axis::kTensor)},
        shards_(usage, coordinate_),
        split_{
            "", candidate_.split->plan,
            trace_step(shards_, candidate_.split->plan, dispatch_network(request.cluster.network))},
        spreading_(usage, split_.trace, arrangement_, request.cluster),
        profile_(usage, split_, *estimate.pieces, request),
        costs_(request, arrangement_, candidate_.zero_stage, candidate_.micro_batch_count,
               candidate_.stage_count) {
    // As a step deals them: the last replicas may get fewer rows, and the last micro-batch too.
    const int64_t replicas = arrangement_.degrees.replica_count();
    const int64_t most = (request.row_count + replicas - 1) / replicas;
    const int64_t replica =
        int64_t{arrangement_.position_of(rank, Axis::kData)} * arrangement_.degrees.fsdp +
        arrangement_.position_of(rank, Axis::kShard) / arrangement_.degrees.cp;
    const int64_t rows = std::clamp<int64_t>(request.row_count - replica * most, 0, most);
    if (rows >= candidate_.micro_batch)
      sizes_[candidate_.micro_batch] = rows / candidate_.micro_batch;
    if (rows % candidate_.micro_batch > 0) sizes_[rows % candidate_.micro_batch] = 1;
  }

  std::vector<PlannedCollective> run() && {
    const int place = arrangement_.position_of(rank_, Axis::kPipeline);
    std::set<int> parameters;
    for (size_t stage = 0; stage < estimate_.rank_of_stage.size(); ++stage) {
      if (estimate_.rank_of_stage[stage] != place) continue;
      const Range segments = estimate_.staging.stages[stage].segments;
      for (auto segment = static_cast<int>(segments.begin); segment < segments.end; ++segment) {
        add_operators(segment);
        const std::vector<int>& own = profile_.segments()[segment].parameters;
        for (const bool of_experts : {false, true}) {
          if (costs_.is_sharded())
            add_unit(own, parameters, segment + 1 == std::ssize(profile_.segments()), of_experts);
        }
        parameters.insert(own.begin(), own.end());
      }
      add_transfers(stage);
    }
    add_sums(parameters);
    return std::move(found_);
  }

 private:
  void add(const char* kind, std::vector<int> ranks, double bytes, int64_t count,
           const char* degree) {
    const auto size = static_cast<int64_t>(std::llround(bytes));
    if (ranks.size() < 2 || size == 0 || count == 0) return;
    std::ranges::sort(ranks);
    const auto known = std::ranges::find_if(found_, [&](const PlannedCollective& one) {
      return one.bytes == size && one.kind == kind && one.ranks == ranks;
    });
    if (known != found_.end()) known->count += count;
    if (known == found_.end()) found_.push_back({kind, std::move(ranks), size, count, degree});
  }

  std::vector<int> ranks_among(const Parts& parts) const {
    const std::vector<int> all = arrangement_.ranks_along(rank_, Axis::kTensor);
    std::vector<int> ranks = split_.plan.mesh.ranks_along(parts, coordinate_);
    for (int& rank : ranks) rank = all[rank];
    return ranks;
  }

  void add_nodes(Range nodes, bool is_replay) {
    for (auto node = static_cast<int>(nodes.begin); node < nodes.end; ++node) {
      for (const auto& [size, count] : sizes_) {
        const double rows = spreading_.own_rows(static_cast<double>(size));
        for (const Collective& collective : split_.trace.nodes[node].collectives) {
          if (is_replay && collective.pass != Work::kForward) continue;
          add(to_string(collective.kind), ranks_among(collective.parts), collective.bytes.at(rows),
              count, "tp");
        }
        for (const Traffic& traffic : spreading_.traffic_of(node, rows)) {
          if (!is_replay || traffic.pass == Work::kForward) add_traffic(traffic, count);
        }
      }
    }
  }

  void add_traffic(const Traffic& traffic, int64_t times) {
    const bool is_ring = traffic.among == Traffic::Among::kRing;
    const bool is_routed = traffic.among == Traffic::Among::kExperts;
    const ContextSplit context = arrangement_.context();
    const Parts parts = is_ring ? context.ring_parts() : context.parts();
    add(is_ring ? "permute" : "all_to_all", ranks_along(is_routed ? expert_parts_ : parts),
        traffic.bytes, traffic.count * times, is_routed ? "ep" : "cp");
  }

  // Each kind is asked for in every layer.
  const std::vector<int>& ranks_along(const Parts& parts) {
    const auto known = std::ranges::find(groups_, parts, &Group::first);
    if (known != groups_.end()) return known->second;
    return groups_.emplace_back(parts, arrangement_.ranks_along(rank_, parts)).second;
  }

  void add_operators(int segment) {
    add_nodes(estimate_.pieces->nodes_of(segment), false);
    const Replay replay = estimate_.is_recomputed[segment] ? Replay::kFull : Replay::kAsAsked;
    for (const Range nodes : profile_.replayed_nodes(segment, replay)) add_nodes(nodes, true);
  }

  bool is_dealt_out(int parameter) const {
    return !expert_parts_.empty() && usage_.values[parameter].is_expert;
  }

  Weights weights_of(int parameter) const {
    const Graph::Value& value = usage_.graph.values[parameter];
    double elements = split_.trace.bytes[parameter].fixed / value.type.element_size;
    if (is_dealt_out(parameter)) {
      const std::vector<int> ranks = arrangement_.ranks_along(rank_, expert_parts_);
      const Range own = even_share({0, value.type.shape[0]}, std::ssize(ranks),
                                   std::ranges::find(ranks, rank_) - ranks.begin());
      elements *= static_cast<double>(own.size()) / static_cast<double>(value.type.shape[0]);
    }
    Weights weights;
    weights.add(value, elements, false);
    return weights;
  }

  // The ranks that shard a parameter, and those that hold copies of each shard.
  std::pair<Parts, Parts> sharing_of(bool is_expert) const {
    const Degrees& degrees = arrangement_.degrees;
    const Parts taken = is_expert ? expert_parts_ : Parts{};
    const Parts all = simplified({{0, degrees.dp * degrees.shard_count(), 1}});
    const AxisPart block{0, costs_.is_sharded() ? degrees.shard_count() : 1, 1};
    const Parts shards = simplified({free_part_of(block, taken)});
    return {shards, required(without(required(without(all, taken)), shards))};
  }

  void add_unit(const std::vector<int>& parameters, const std::set<int>& earlier, bool is_last,
                bool of_experts) {
    double bytes = 0;
    double summed = 0;
    double summed_first = 0;
    for (const int parameter : parameters) {
      if (is_dealt_out(parameter) != of_experts) continue;
      const Weights weights = weights_of(parameter);
      bytes += weights.bytes;
      summed += costs_.summed_bytes(weights);
      if (!earlier.contains(parameter)) summed_first += costs_.summed_bytes(weights);
    }
    const int64_t count = candidate_.micro_batch_count;
    const auto [shards, copies] = sharing_of(of_experts);
    // The last unit stays gathered from its forward pass to its backward pass.
    const int64_t visits = is_last ? 1 : 2;
    const bool is_first = summed_first > 0 || summed == 0;
    add("all_gather", ranks_along(shards), bytes,
        candidate_.zero_stage == 3 ? visits * count : static_cast<int64_t>(is_first), "fsdp");
    add("reduce_scatter", ranks_along(shards), summed_first, candidate_.zero_stage == 1 ? 1 : count,
        "fsdp");
    add("all_reduce", ranks_along(copies), summed_first / position_count(shards), 1, "dp");
  }

  // Activations go to the next stage, and their gradients to the one before.
  void add_transfers(size_t stage) {
    const std::vector<int> ranks = arrangement_.ranks_along(rank_, Axis::kPipeline);
    const auto send = [&](size_t other, int64_t cut) {
      if (ranks[estimate_.rank_of_stage[other]] == rank_) return;
      for (const auto& [rows, count] : sizes_) {
        add("send", {rank_, ranks[estimate_.rank_of_stage[other]]},
            profile_.segments()[cut].sent_bytes.at(spreading_.own_rows(static_cast<double>(rows))),
            count, "pp");
      }
    };
    const Range segments = estimate_.staging.stages[stage].segments;
    if (stage > 0) send(stage - 1, segments.begin);
    if (stage + 1 < estimate_.rank_of_stage.size()) send(stage + 1, segments.end);
  }

  // Buckets are shown as one sum.
  void add_sums(const std::set<int>& parameters) {
    std::map<bool, double> totals;
    std::map<std::vector<int>, double> pending;
    for (const int parameter : parameters) {
      const double bytes = costs_.summed_bytes(weights_of(parameter));
      totals[is_dealt_out(parameter)] += bytes;
      pending[ranks_among(split_.trace.pending_gradients[parameter])] +=
          bytes / position_count(sharing_of(is_dealt_out(parameter)).first);
    }
    for (const auto& [ranks, bytes] : pending) add("all_reduce", ranks, bytes, 1, "tp");
    if (costs_.is_sharded()) return;
    for (const auto& [of_experts, bytes] : totals) {
      add("all_reduce", ranks_along(sharing_of(of_experts).second), bytes, 1,
          arrangement_.degrees.dp > 1 ? "dp" : "cp");
    }
  }

  using Group = std::pair<Parts, std::vector<int>>;

  const Usage& usage_;
  const Estimate& estimate_;
  const Candidate& candidate_;
  const Arrangement& arrangement_;
  int rank_;
  Coordinate coordinate_;
  Shards shards_;
  TensorSplit split_;
  Spreading spreading_;
  Profile profile_;
  ReplicaCosts costs_;
  Parts expert_parts_ = arrangement_.degrees.expert_parts();
  std::list<Group> groups_;
  // How many micro-batches there are of each size.
  std::map<int64_t, int64_t> sizes_;
  std::vector<PlannedCollective> found_;
};

std::string layouts_in_words(const std::vector<LayoutRef>& layouts, const Mesh& mesh) {
  std::string text;
  for (const LayoutRef& layout : layouts) {
    if (layout) text += (text.empty() ? "" : " and ") + to_string(*layout, mesh);
  }
  return text;
}

}  // namespace

std::vector<ModelStage> stages_of(const Estimate& estimate) {
  const Flow& flow = estimate.pieces->flow;
  const bool is_cut = estimate.staging.stages.size() > 1;
  std::vector<ModelStage> stages;
  for (const StageChoice& choice : estimate.staging.stages) {
    const int first = static_cast<int>(choice.segments.begin);
    const int last = std::min(static_cast<int>(choice.segments.end), flow.piece_count());
    ModelStage& stage = stages.emplace_back(
        ModelStage{.cost = choice.cost, .fixed_bytes = choice.state_bytes + choice.scratch_bytes});
    for (int piece = first; piece < last; ++piece) {
      stage.pieces.push_back(flow.piece(piece).path);
      if (estimate.is_recomputed[piece]) stage.recomputed.push_back(flow.piece(piece).path);
    }
    if (is_cut) stage.parameters_read = flow.parameters_read(first, last);
    if (last < flow.piece_count())
      stage.sent = estimate.pieces->ports[last].value_or(std::vector<Port>{});
  }
  return stages;
}

std::vector<std::string> operators_of(const Usage& usage, const TensorSplit& split) {
  std::vector<int> call_of(usage.nodes.size());
  for (int call = 0; call < std::ssize(usage.calls); ++call)
    std::fill_n(call_of.begin() + usage.calls[call].nodes.begin, usage.calls[call].nodes.size(),
                call);
  std::vector<std::string> lines;
  std::set<const Strategy*> seen;
  for (size_t index = 0; index < usage.nodes.size(); ++index) {
    const Strategy& strategy = *split.trace.nodes[index].strategy;
    const bool is_view = usage.nodes[index].derivative.family == Derivative::Family::kView;
    if (is_view || !seen.insert(&strategy).second || working_parts(strategy).empty()) continue;
    const std::string& path = usage.calls[call_of[index]].path;
    lines.push_back((path.empty() ? "" : path + ": ") +
                    std::string(usage.graph.nodes[index].operator_name()) + " of " +
                    layouts_in_words(strategy.operands, split.plan.mesh) + " gives " +
                    layouts_in_words(strategy.results, split.plan.mesh));
  }
  return lines;
}

std::vector<PlannedCollective> collectives_of(const Usage& usage, const JobRequest& request,
                                              const Estimate& estimate, int rank) {
  return Rehearsal(usage, request, estimate, rank).run();
}

}  // namespace shardwright
