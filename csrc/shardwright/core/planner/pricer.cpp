#include "shardwright/core/planner/pricer.h"

#include <algorithm>
#include <cmath>

#include "shardwright/core/error.h"
#include "shardwright/core/planner/parameter_traffic.h"
#include "shardwright/core/rules/loss_statistics.h"
#include "shardwright/core/schedule/patterns.h"
#include "shardwright/core/step/transfers.h"

namespace shardwright {
namespace {

// No rank could hold the program of a longer step.
constexpr int64_t kMostPasses = 1U << 24U;

Schedule whole_schedule(const JobRequest& request, const Candidate& candidate) {
  const int ranks = candidate.arrangement.degrees.pp;
  if (ranks > 1 && request.own_schedule) return *request.own_schedule;
  if (candidate.micro_batch_count > kMostPasses / candidate.stage_count)
    fail("a step of ", candidate.micro_batch_count, " micro-batches is too long to list");
  const auto count = static_cast<int>(candidate.micro_batch_count);
  return ranks == 1 ? single_stage_schedule(count)
                    : named_schedule(candidate.schedule, ranks, candidate.stage_count, count);
}

TraceSetting setting_of(const Usage& usage, const JobRequest& request, const Estimate& estimate) {
  const StageModules& modules = *estimate.modules;
  TraceSetting setting;
  for (size_t stage = 1; stage < estimate.rank_of_stage.size(); ++stage) {
    // A rank hands tensors to its own next stage as they are.
    if (estimate.rank_of_stage[stage] == estimate.rank_of_stage[stage - 1]) continue;
    const auto cut = static_cast<int>(estimate.staging.stages[stage].segments.begin);
    for (const Port& port : modules.ports[cut].value_or(std::vector<Port>{})) {
      setting.crossings.push_back(
          {modules.flow.value_at(port), static_cast<int>(modules.nodes_of(cut).begin)});
    }
  }
  const int cp = estimate.candidate.arrangement.degrees.cp;
  if (cp == 1 || request.main_value < 0) return setting;
  const Shape& shape = usage.graph.values[request.main_value].type.shape;
  if (shape.size() > 1 && shape[1] >= cp) setting.split_input = request.main_value;
  return setting;
}

// Traces one rank among all those of its replica, where the search has traced tp alone.
Trace trace_rank(const Usage& usage, const JobRequest& request, const Candidate& candidate,
                 const TraceSetting& setting, const Coordinate& coordinate) {
  const Degrees& degrees = candidate.arrangement.degrees;
  TensorPlan plan = candidate.split->plan;
  plan.mesh = Mesh::of_shape({degrees.cp, degrees.tp}, plan.mesh.names());
  return trace_step(Shards(usage, Coordinate{coordinate[0] % degrees.cp, coordinate[1]}), plan,
                    dispatch_network(request.cluster.network), setting);
}

const char* degree_along(const Parts& parts) {
  return std::ranges::count(parts, 0, &AxisPart::axis) > 0 ? "cp" : "tp";
}

class Pricer {
 public:
  Pricer(const Usage& usage, const JobRequest& request, const Estimate& estimate,
         const Holdings& holdings, int rank)
      : usage_(usage),
        request_(request),
        estimate_(estimate),
        arrangement_(estimate.candidate.arrangement),
        degrees_(arrangement_.degrees),
        place_(arrangement_.position_of(rank, Axis::kPipeline)),
        schedule_(whole_schedule(request, estimate.candidate)),
        list_(arrangement_.mesh_at(place_), rank),
        parameters_(usage, request, estimate, holdings, list_),
        setting_(setting_of(usage, request, estimate)),
        trace_(trace_rank(usage, request, estimate.candidate, setting_, list_.coordinate())),
        spreading_(usage, estimate.candidate.split->trace, arrangement_, request.cluster,
                   list_.coordinate()),
        profile_(usage, *estimate.candidate.split, *estimate.modules, request) {}

  std::vector<PricedCollective> run(const Settings& settings) && {
    if (request_.takes_first_pass(estimate_.candidate.micro_batch_count)) add_first_pass();
    const StepProgram program =
        lower_step(schedule_, order_transfers(schedule_, estimate_.staging.costs())[place_],
                   parameters_.outline());
    for (const Instruction& instruction : program.instructions) {
      if (instruction.visits) parameters_.add_visits(*instruction.visits);
      switch (instruction.kind) {
        using enum Instruction::Kind;
        case kCompute:
          note_pass(instruction.action);
          break;
        case kSend:
          add_send(instruction);
          break;
        case kReceive:
          break;
        case kSumLoss:
          add_loss_sum();
          break;
        case kSumGradients:
          parameters_.add_sums(add_passes(), settings);
          break;
        case kSendTiedWeights:
        case kSumTiedGradients:
          parameters_.add_ties(instruction.kind == kSumTiedGradients);
      }
    }
    return std::move(list_).take();
  }

 private:
  // Passes with the same operators on the same sizes are priced once.
  struct Pass {
    int stage = 0;
    bool is_forward = true;
    double rows = 0;
    double routed_rows = 0;

    auto operator<=>(const Pass&) const = default;
  };

  // Lists the forward passes that a loss which joins rows adds to a step, and its exchange.
  void add_first_pass() {
    const Schedule schedule = without_backward(schedule_);
    const StepProgram program =
        lower_step(schedule, order_transfers(schedule, estimate_.staging.costs())[place_],
                   parameters_.outline());
    for (const Instruction& instruction : program.instructions) {
      // Weights that stay gathered are listed with the second pass.
      if (instruction.visits && estimate_.candidate.zero_stage == 3)
        parameters_.add_visits(*instruction.visits);
      if (instruction.kind == Instruction::Kind::kCompute) note_pass(instruction.action);
      if (instruction.kind == Instruction::Kind::kSend) add_send(instruction);
    }
    if (place_ != estimate_.rank_of_stage.back()) return;
    list_.add("all_gather", replica_parts(),
              request_.loss_bytes(estimate_.candidate.micro_batch_count), "dp");
  }

  Parts replica_parts() const { return simplified({{0, degrees_.replica_count(), degrees_.cp}}); }

  // The last replicas may get fewer rows, and the last micro-batch too. A replica that has none
  // left runs one all the same if others need its experts.
  double rows_of(const Coordinate& coordinate, int micro_batch) const {
    const int64_t most = (request_.row_count - 1) / degrees_.replica_count() + 1;
    const int64_t own =
        std::clamp<int64_t>(request_.row_count - coordinate[0] / degrees_.cp * most, 0, most);
    const int64_t count = schedule_.micro_batch_count;
    const int64_t size = estimate_.candidate.micro_batch;
    const int64_t rows = degrees_.pp > 1 && request_.own_schedule && request_.micro_batch == 0
                             ? own * (micro_batch + 1) / count - own * micro_batch / count
                             : std::clamp<int64_t>(own - micro_batch * size, 0, size);
    return static_cast<double>(degrees_.cp % degrees_.ep == 0 ? rows : std::max<int64_t>(rows, 1));
  }

  void note_pass(const Action& action) {
    Pass pass{action.stage, action.work == Work::kForward,
              rows_of(list_.coordinate(), action.micro_batch)};
    if (pass.rows == 0 || action.work == Work::kWeightGradient) return;
    const Parts experts = degrees_.expert_parts();
    Coordinate other = list_.coordinate();
    for (int position = 0; position < degrees_.ep; ++position) {
      move_to(other, experts, position);
      pass.routed_rows += rows_of(other, action.micro_batch) * spreading_.share_of_tokens(other);
    }
    ++passes_[pass];
  }

  // Returns the gradients that the backward passes have made.
  ParameterTraffic::Arrivals add_passes() {
    std::map<int, int64_t> first_uses;
    const auto parameter_count = std::ssize(trace_.pending_gradients);
    for (const auto& [pass, count] : passes_) {
      const Range segments = estimate_.staging.stages[pass.stage].segments;
      std::set<int> arrived;
      for (auto segment = static_cast<int>(segments.begin); segment < segments.end; ++segment) {
        const Range nodes = estimate_.modules->nodes_of(segment);
        add_nodes(nodes, pass, count, false);
        if (pass.is_forward) continue;
        const Replay replay = estimate_.is_recomputed[segment] ? Replay::kFull : Replay::kAsAsked;
        for (const Range replayed : profile_.replayed_nodes(segment, replay))
          add_nodes(replayed, {pass.stage, true, pass.rows, pass.routed_rows}, count, true);
        for (int64_t node = nodes.begin; node < nodes.end; ++node) {
          for (const int value : usage_.graph.nodes[node].operands) {
            if (value >= parameter_count || !usage_.values[value].has_gradient ||
                !usage_.nodes[node].has_gradient || !arrived.insert(value).second)
              continue;
            first_uses.try_emplace(value, node);
            parameters_.add_arrival(value, trace_.pending_gradients[value], count);
          }
        }
      }
    }
    ParameterTraffic::Arrivals arrivals;
    for (const auto& [value, node] : first_uses)
      arrivals.emplace_back(value, trace_.pending_gradients[value]);
    std::ranges::stable_sort(arrivals, std::greater(),
                             [&](const auto& arrival) { return first_uses[arrival.first]; });
    return arrivals;
  }

  void add(const Collective& collective, double rows, int64_t count) {
    if (collective.needs_several_rows && rows == 1) return;
    list_.add(to_string(collective.kind), collective.parts, collective.bytes.at(rows),
              degree_along(collective.parts), count);
  }

  void add_nodes(Range nodes, const Pass& pass, int64_t count, bool is_replay) {
    for (auto node = static_cast<int>(nodes.begin); node < nodes.end; ++node) {
      for (const Collective& collective : trace_.nodes[node].collectives) {
        if ((collective.pass == Work::kForward) != pass.is_forward) continue;
        if (collective.value < 0) {
          add_loss_statistics(collective, node, pass.rows, count);
        } else if (!is_replay || is_repeated(collective, nodes)) {
          add(collective, pass.rows, count);
        }
      }
      if (pass.is_forward) add_error_flag(node, count, is_replay);
      add_softmax_statistics(node, pass, count);
      for (const Traffic& traffic : spreading_.traffic_of(node, pass.rows, pass.routed_rows)) {
        if ((traffic.pass == Work::kForward) != pass.is_forward) continue;
        list_.add(to_string(traffic.kind), spreading_.parts_of(traffic), traffic.bytes,
                  traffic.among == Traffic::Among::kExperts ? "ep" : "cp", traffic.count * count);
      }
    }
  }

  // A tensor remembers its reduced sum, so recomputation does not reduce again what it has kept.
  bool is_repeated(const Collective& collective, Range replayed) const {
    if (collective.kind != StepKind::kAllReduce) return true;
    const int maker = usage_.storage_of(collective.value).maker;
    return maker >= replayed.begin &&
           !(estimate_.is_selective &&
             usage_.nodes[maker].derivative.family == Derivative::Family::kProduct);
  }

  // If one rank's kernel could refuse its shard of an operand, ranks exchange a flag. Indices are
  // checked only on a CPU, and only the first time.
  void add_error_flag(int index, int64_t count, bool is_replay) {
    const Graph::Node& node = usage_.graph.nodes[index];
    const Strategy& strategy = *trace_.nodes[index].strategy;
    if (!node.signature || usage_.nodes[index].derivative.family != Derivative::Family::kStream)
      return;
    const bool checks_indices = !is_replay && !request_.cluster.device.is_accelerator();
    for (size_t operand = 0; operand < node.operands.size(); ++operand) {
      if (!node.signature->operands[operand].may_be_refused ||
          !strategy.operands[operand]->is_split() ||
          (node.call.operands[operand].kind <= NumberKind::kInteger && !checks_indices))
        continue;
      const Parts parts = working_parts(strategy);
      list_.add("all_reduce", parts, 1, degree_along(parts), count);
      return;
    }
  }

  // A softmax over a split dimension reduces its peaks and its sums, and its backward pass one sum.
  void add_softmax_statistics(int index, const Pass& pass, int64_t count) {
    const Graph::Node& node = usage_.graph.nodes[index];
    if (node.operator_name() != "_softmax" ||
        !(pass.is_forward || usage_.nodes[index].has_gradient))
      return;
    if (node.call.dim_count(0) == 0) return;
    const Layout& scores = *trace_.nodes[index].arrivals[0];
    const auto dim = wrap_dim(required(node.call.integer("dim")), node.call.dim_count(0));
    Shape shape = scores.local_shape({list_.coordinate()[0] % degrees_.cp, list_.coordinate()[1]});
    shape[dim] = std::max(node.call.operands[0].element_size, 4);
    const Parts parts = parts_of(scores.dims()[dim]);
    const Amount bytes =
        Shards(usage_).scaled(node.operands[0], static_cast<double>(element_count(shape)));
    list_.add("all_reduce", parts, bytes.at(pass.rows), degree_along(parts),
              pass.is_forward ? 2 * count : count);
  }

  // With many classes, a loss on a CPU also passes on the sums of its SIMD lanes, so that it rounds
  // as one process does.
  void add_loss_statistics(const Collective& gather, int node, double rows, int64_t count) {
    const OperandType& scores = usage_.graph.nodes[node].call.operands[0];
    const bool follows_lanes = !request_.cluster.device.is_accelerator() &&
                               scores.element_size == 4 && scores.shape.size() == 2 &&
                               scores.shape[1] >= kFewestClassesForLanes;
    const double column = gather.bytes.at(rows) / kLossStatisticCount;
    list_.add(
        "all_gather", gather.parts,
        column * static_cast<double>(kLossStatisticCount + (follows_lanes ? 1 + kLaneCount : 0)),
        "tp", count);
    if (follows_lanes)
      list_.add("all_reduce", gather.parts, column / position_count(gather.parts), "tp", count);
  }

  // Activations go to the next stage, and their gradients to the one before.
  void add_send(const Instruction& send) {
    const bool is_forward = send.action.work == Work::kForward;
    const StageChoice& later = estimate_.staging.stages[send.action.stage + (is_forward ? 1 : 0)];
    const int64_t node = estimate_.modules->nodes_of(static_cast<int>(later.segments.begin)).begin;
    const double rows = rows_of(list_.coordinate(), send.action.micro_batch);
    int64_t payload = 0;
    for (size_t index = 0; rows > 0 && index < setting_.crossings.size(); ++index) {
      if (setting_.crossings[index].node != node) continue;
      const TransferTrace& transfer = trace_.crossings[index][is_forward ? 0 : 1];
      for (const Collective& sum : transfer.collectives) add(sum, rows, 1);
      payload += round_up(std::llround(transfer.bytes.at(rows)), kPayloadAlignment);
    }
    const int peer = arrangement_.ranks_along(list_.rank(), Axis::kPipeline)[send.peer];
    list_.add_among("send", {list_.rank(), peer}, static_cast<double>(payload), "pp");
  }

  void add_loss_sum() {
    constexpr double kBytes = kLossTotalCount * sizeof(double);
    if (degrees_.pp > 1) {
      list_.add_among("all_reduce", Mesh::of_shape({arrangement_.rank_count()}).ranks(), kBytes,
                      "pp");
    } else {
      list_.add("all_reduce", replica_parts(), kBytes, "dp");
    }
  }

  const Usage& usage_;
  const JobRequest& request_;
  const Estimate& estimate_;
  const Arrangement& arrangement_;
  const Degrees& degrees_;
  int place_;
  Schedule schedule_;
  CollectiveList list_;
  ParameterTraffic parameters_;
  TraceSetting setting_;
  Trace trace_;
  Spreading spreading_;
  Profile profile_;
  std::map<Pass, int64_t> passes_;
};

}  // namespace

std::vector<PricedCollective> price_collectives(const Usage& usage, const JobRequest& request,
                                                const Estimate& estimate, const Holdings& holdings,
                                                const Settings& settings, int rank) {
  return Pricer(usage, request, estimate, holdings, rank).run(settings);
}

}  // namespace shardwright
