#include "shardwright/core/planner/describe.h"

#include <algorithm>
#include <cmath>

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
        profile_(usage, split_, *estimate.pieces, request),
        costs_(request, arrangement_, candidate_.zero_stage, candidate_.micro_batch_count,
               candidate_.stage_count) {
    // As a step deals them: the last replicas may get fewer rows, and the last micro-batch too.
    const int64_t replicas = arrangement_.replica_count();
    const int64_t most = (request.row_count + replicas - 1) / replicas;
    const int64_t replica =
        int64_t{arrangement_.position_of(rank, Axis::kData)} * arrangement_.degrees.fsdp +
        arrangement_.position_of(rank, Axis::kShard);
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
        if (costs_.is_sharded())
          add_unit(own, parameters, segment + 1 == std::ssize(profile_.segments()));
        parameters.insert(own.begin(), own.end());
      }
      add_transfers(stage);
    }
    add_sums(parameters);
    return std::move(found_);
  }

 private:
  void add(const char* kind, std::vector<int> ranks, double bytes, int64_t count, Axis axis) {
    const auto size = static_cast<int64_t>(std::llround(bytes));
    if (ranks.size() < 2 || size == 0 || count == 0) return;
    std::ranges::sort(ranks);
    const auto known = std::ranges::find_if(found_, [&](const PlannedCollective& one) {
      return one.bytes == size && one.kind == kind && one.ranks == ranks;
    });
    if (known != found_.end()) known->count += count;
    if (known == found_.end())
      found_.push_back(
          {kind, std::move(ranks), size, count, kAxisNames[static_cast<size_t>(axis)]});
  }

  std::vector<int> ranks_among(const Parts& parts) const {
    const std::vector<int> all = arrangement_.ranks_along(rank_, Axis::kTensor);
    std::vector<int> ranks = split_.plan.mesh.ranks_along(parts, coordinate_);
    for (int& rank : ranks) rank = all[rank];
    return ranks;
  }

  void add_nodes(Range nodes, bool is_replay) {
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      for (const Collective& collective : split_.trace.nodes[node].collectives) {
        if (is_replay && collective.pass != Work::kForward) continue;
        for (const auto& [rows, count] : sizes_) {
          add(to_string(collective.kind), ranks_among(collective.parts),
              collective.bytes.at(static_cast<double>(rows)), count, Axis::kTensor);
        }
      }
    }
  }

  void add_operators(int segment) {
    add_nodes(estimate_.pieces->nodes_of(segment), false);
    const Replay replay = estimate_.is_recomputed[segment] ? Replay::kFull : Replay::kAsAsked;
    for (const Range nodes : profile_.replayed_nodes(segment, replay)) add_nodes(nodes, true);
  }

  Weights weights_of(int parameter) const {
    const Graph::Value& value = usage_.graph.values[parameter];
    const double bytes = split_.trace.bytes[parameter].fixed;
    const double elements = bytes / value.type.element_size;
    return {1, elements, bytes, value.is_trained ? elements : 0, value.is_trained ? bytes : 0};
  }

  void add_unit(const std::vector<int>& parameters, const std::set<int>& earlier, bool is_last) {
    double bytes = 0;
    double summed = 0;
    double summed_first = 0;
    for (const int parameter : parameters) {
      bytes += weights_of(parameter).bytes;
      summed += costs_.summed_bytes(weights_of(parameter));
      if (!earlier.contains(parameter)) summed_first += costs_.summed_bytes(weights_of(parameter));
    }
    const int64_t count = candidate_.micro_batch_count;
    const std::vector<int> shards = arrangement_.ranks_along(rank_, Axis::kShard);
    // The last unit stays gathered from its forward pass to its backward pass.
    const int64_t visits = is_last ? 1 : 2;
    const bool is_first = summed_first > 0 || summed == 0;
    add("all_gather", shards, bytes,
        candidate_.zero_stage == 3 ? visits * count : static_cast<int64_t>(is_first), Axis::kShard);
    add("reduce_scatter", shards, summed_first, candidate_.zero_stage == 1 ? 1 : count,
        Axis::kShard);
    add("all_reduce", arrangement_.ranks_along(rank_, Axis::kData),
        summed_first / arrangement_.degrees.fsdp, 1, Axis::kData);
  }

  // Activations go to the next stage, and their gradients to the one before.
  void add_transfers(size_t stage) {
    const std::vector<int> ranks = arrangement_.ranks_along(rank_, Axis::kPipeline);
    const auto send = [&](size_t other, int64_t cut) {
      if (ranks[estimate_.rank_of_stage[other]] == rank_) return;
      for (const auto& [rows, count] : sizes_) {
        add("send", {rank_, ranks[estimate_.rank_of_stage[other]]},
            profile_.segments()[cut].sent_bytes.at(static_cast<double>(rows)), count,
            Axis::kPipeline);
      }
    };
    const Range segments = estimate_.staging.stages[stage].segments;
    if (stage > 0) send(stage - 1, segments.begin);
    if (stage + 1 < estimate_.rank_of_stage.size()) send(stage + 1, segments.end);
  }

  // Buckets are shown as one sum.
  void add_sums(const std::set<int>& parameters) {
    double total = 0;
    std::map<std::vector<int>, double> pending;
    for (const int parameter : parameters) {
      const double bytes = costs_.summed_bytes(weights_of(parameter));
      total += bytes;
      pending[ranks_among(split_.trace.pending_gradients[parameter])] +=
          bytes / arrangement_.degrees.fsdp;
    }
    for (const auto& [ranks, bytes] : pending) add("all_reduce", ranks, bytes, 1, Axis::kTensor);
    if (!costs_.is_sharded())
      add("all_reduce", arrangement_.ranks_along(rank_, Axis::kData), total, 1, Axis::kData);
  }

  const Usage& usage_;
  const Estimate& estimate_;
  const Candidate& candidate_;
  const Arrangement& arrangement_;
  int rank_;
  Coordinate coordinate_;
  Shards shards_;
  TensorSplit split_;
  Profile profile_;
  ReplicaCosts costs_;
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
