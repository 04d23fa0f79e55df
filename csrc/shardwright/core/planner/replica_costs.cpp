#include "shardwright/core/planner/replica_costs.h"

#include <algorithm>
#include <numeric>

#include "shardwright/core/sharding/fusion.h"

namespace shardwright {
namespace {

Cost cost_along(StepKind kind, const AxisPlace& place, const Network& network) {
  return place.size == 1 ? Cost{} : cost_per_byte(kind, place.reach(network), network);
}

}  // namespace

double Seconds::total() const {
  return computation + recomputation + first_pass + frozen_models + tensor_parallel +
         context_parallel + expert_parallel + data_parallel + bubble + optimizer;
}

void Seconds::add(const Seconds& other, double times) {
  computation += times * other.computation;
  recomputation += times * other.recomputation;
  first_pass += times * other.first_pass;
  frozen_models += times * other.frozen_models;
  tensor_parallel += times * other.tensor_parallel;
  context_parallel += times * other.context_parallel;
  expert_parallel += times * other.expert_parallel;
  data_parallel += times * other.data_parallel;
  bubble += times * other.bubble;
  optimizer += times * other.optimizer;
}

void Memory::add(const Memory& other) {
  weights += other.weights;
  gradients += other.gradients;
  optimizer += other.optimizer;
  frozen_models += other.frozen_models;
}

ReplicaCosts::ReplicaCosts(const JobRequest& request, const Arrangement& arrangement,
                           int zero_stage, int64_t micro_batch_count, int stage_count)
    : request_(request),
      device_(request.cluster.device),
      software_(request.cluster.software),
      arrangement_(arrangement),
      degrees_(arrangement.degrees),
      zero_stage_(zero_stage),
      counts_(usual_counts(zero_stage, degrees_.pp > 1)),
      accumulates_(micro_batch_count > 1),
      has_several_stages_(stage_count > degrees_.pp),
      is_sharded_(request.is_sharded(degrees_)),
      seconds_per_operator_(software_.seconds_per_operator) {
  const Network& network = request.cluster.network;
  // A pipeline that splits no parameter computes on plain tensors.
  if (degrees_.pp == 1 || degrees_.tp * degrees_.cp * degrees_.ep > 1 || is_sharded_)
    seconds_per_operator_ += software_.seconds_per_dispatch;
  of_others_ = sharing_among(1);
  of_experts_ = degrees_.ep == 1 ? of_others_ : sharing_among(degrees_.ep);
  tensor_sum_ = cost_along(StepKind::kAllReduce, arrangement.place_of(Axis::kTensor), network);
  if (degrees_.pp > 1)
    send_ = send_cost(arrangement.place_of(Axis::kPipeline).reach(network), network);
}

ReplicaCosts::Sharing ReplicaCosts::sharing_among(int ways) const {
  const Network& network = request_.cluster.network;
  const int taken = std::gcd(ways, degrees_.shard_count());
  const int shards = is_sharded_ ? degrees_.shard_count() / taken : 1;
  const int copies = degrees_.dp * degrees_.shard_count() / ways / shards;
  const AxisPlace among_copies = copies == degrees_.dp && ways * shards == degrees_.shard_count()
                                     ? arrangement_.place_of(Axis::kData)
                                     : arrangement_.place_in_shard_axis(copies, ways * shards);
  return {
      static_cast<double>(shards), copies,
      cost_along(StepKind::kAllGather, arrangement_.place_in_shard_axis(shards, taken), network),
      cost_along(StepKind::kAllReduce, among_copies, network)};
}

Weights ReplicaCosts::held(Weights weights) const {
  const double share = arrangement_.share_of_experts(weights.expert_count);
  for (double* amount : {&weights.elements, &weights.bytes, &weights.trained_elements,
                         &weights.trained_bytes, &weights.pending_bytes, &weights.spared_bytes})
    *amount *= share;
  return weights;
}

double ReplicaCosts::trained_bytes(const Weights& weights) const {
  return request_.stored_size > 0 ? weights.trained_elements * request_.stored_size
                                  : weights.trained_bytes;
}

double ReplicaCosts::stored_bytes(const Weights& weights) const {
  if (request_.stored_size == 0) return weights.bytes;
  return trained_bytes(weights) +
         (weights.elements - weights.trained_elements) * request_.frozen_stored_size;
}

double ReplicaCosts::summed_bytes(const Weights& weights) const {
  return std::max(weights.trained_elements * request_.summed_size,
                  request_.summed_size > 0 ? 0 : weights.trained_bytes);
}

// An accelerator works while its host prepares the next operators, and waits only if that is
// slower.
double ReplicaCosts::seconds_of(const Effort& effort) const {
  const double host = effort.operator_count * seconds_per_operator_ +
                      effort.collective_count * software_.seconds_per_collective;
  const double rest = effort.device_seconds + effort.network_seconds;
  return device_.is_accelerator() ? std::max(host, rest) : host + rest;
}

double ReplicaCosts::exposed(double network_seconds, double beside) const {
  return network_seconds - software_.overlap * std::min(network_seconds, beside);
}

double ReplicaCosts::offload_seconds(double bytes) const {
  return device_.is_accelerator() ? bytes / device_.offload_bytes_per_second
                                  : stream_seconds(2 * bytes, device_);
}

// A rank's own shard is first copied into the buffer, in the type that it computes with.
double ReplicaCosts::gather_seconds(const Weights& weights, double beside) const {
  if (weights.count == 0) return 0;
  const Sharing& sharing = sharing_of(weights);
  const double stored = stored_bytes(weights) / sharing.shards;
  const double copy = request_.offloads_parameters
                          ? offload_seconds(stored)
                          : stream_seconds(stored + weights.bytes / sharing.shards, device_);
  const bool copies = zero_stage_ == 3 || is_shard_apart();
  return (copies ? copy : 0) +
         exposed(sharing.gather.seconds(weights.bytes - weights.spared_bytes), beside);
}

double ReplicaCosts::scatter_seconds(const Weights& weights, double beside) const {
  if (weights.trained_bytes == 0) return 0;
  const Sharing& sharing = sharing_of(weights);
  const double own = summed_bytes(weights) / sharing.shards;
  const double copy =
      request_.offloads_parameters ? offload_seconds(own) : stream_seconds(3 * own, device_);
  return copy + exposed(sharing.gather.seconds(summed_bytes(weights)), beside);
}

// This unit and the next are gathered, and its gradient and the last one's are whole. The gradient
// of a lone parameter is its own flat buffer.
double ReplicaCosts::buffer_bytes(const Weights& own, const Weights& usual) const {
  const double gathered = zero_stage_ == 3 ? own.bytes + std::min(own.bytes, usual.bytes) : 0;
  if (zero_stage_ == 1 && accumulates_) return gathered;
  if (own.count > 1) return gathered + 2 * summed_bytes(own);
  return gathered + (summed_bytes(own) == own.trained_bytes ? 0 : summed_bytes(own));
}

StageCost ReplicaCosts::traffic_of(const Weights& given, const UnitCounts& counts,
                                   const StageCost& beside) const {
  const Weights weights = held(given);
  // The gathers and the reductions of a backward pass share its time.
  const double backward = beside.time_of(Work::kBackward) / 2;
  StageCost cost{0, 0, 0};
  if (counts.forward_gathers > 0)
    cost.forward = counts.forward_gathers * gather_seconds(weights, beside.forward);
  if (counts.backward_gathers > 0)
    cost.input_gradient = counts.backward_gathers * gather_seconds(weights, backward);
  if (counts.reductions > 0)
    cost.input_gradient += counts.reductions * scatter_seconds(weights, backward);
  return cost;
}

ReplicaCosts::Priced ReplicaCosts::price(const SegmentWork& work, const Profile::Kind& kind,
                                         const Profile::Kind& usual) const {
  Priced priced{{{seconds_of(work.forward), seconds_of(work.input_gradient),
                  seconds_of(work.weight_gradient), 0, work.kept_bytes, work.kept_for_weights},
                 work.peak_bytes}};
  StageCost& cost = priced.way.cost;
  Seconds& seconds = priced.seconds;
  const double more_kept = kind.is_block ? (software_.kept_factor - 1) * work.kept_bytes : 0;
  cost.activations += more_kept;
  priced.way.peak_bytes += more_kept;
  Effort all;
  for (const Effort* effort : {&work.forward, &work.input_gradient, &work.weight_gradient}) {
    seconds.computation += seconds_of({effort->operator_count, effort->device_seconds});
    all += *effort;
  }
  const double waiting = std::max(cost.both_passes() - seconds.computation, 0.0);
  if (all.network_seconds > 0) {
    seconds.context_parallel = waiting * all.context_seconds / all.network_seconds;
    seconds.expert_parallel = waiting * all.expert_seconds / all.network_seconds;
  }
  seconds.tensor_parallel =
      std::max(waiting - seconds.context_parallel - seconds.expert_parallel, 0.0);
  cost.input_gradient += seconds.recomputation = seconds_of(work.replay);
  priced.work = cost;
  const auto add = [](double& pass, double& purpose, double amount) {
    pass += amount;
    purpose += amount;
  };
  for (const Weights* given : {&kind.own, &kind.shared, &kind.experts}) {
    if (given->count == 0) continue;
    const Weights weights = held(*given);
    // Each micro-batch's gradients are added to those before, or copied into a flat buffer.
    const double apart = weights.trained_bytes + summed_bytes(weights) * (accumulates_ ? 2 : 1);
    const double traffic = software_.accumulates_in_products ? 0 : apart;
    const double copying = accumulates_ || is_sharded_ ? stream_seconds(traffic, device_) : 0;
    add(cost.input_gradient, seconds.computation, copying);
    priced.work.input_gradient += copying;
    if (!is_sharded_) continue;
    // Experts are gathered and reduced in the same rounds as the rest of their block.
    const bool are_experts = weights.expert_count > 0;
    const double visit = are_experts && kind.own.count > 0 ? 0 : software_.seconds_per_gather;
    const StageCost usual_traffic = traffic_of(*given, counts_.unit, priced.work);
    add(cost.forward, seconds.data_parallel, visit + usual_traffic.forward);
    add(cost.input_gradient, seconds.data_parallel, visit + usual_traffic.input_gradient);
    priced.traffic.forward += usual_traffic.forward;
    priced.traffic.input_gradient += usual_traffic.input_gradient;
    priced.way.peak_bytes += buffer_bytes(weights, are_experts ? held(usual.experts) : usual.own);
    // Shared memory sums gradients where they lie, and they come only as the activations leave.
    if (!device_.is_accelerator() && weights.count > 1 && !(zero_stage_ == 1 && accumulates_))
      priced.way.peak_bytes -= std::min(work.kept_bytes, summed_bytes(weights));
  }
  if (request_.offloads_activations) {
    add(cost.forward, seconds.computation, offload_seconds(work.kept_bytes));
    add(cost.input_gradient, seconds.computation, offload_seconds(work.kept_bytes));
    if (device_.is_accelerator()) cost.activations = cost.weight_activations = 0;
  }
  return priced;
}

bool ReplicaCosts::has_late_gradients() const {
  return !accumulates_ && !has_several_stages_ && (is_sharded_ || degrees_.replica_count() == 1);
}

Memory ReplicaCosts::state_of(const Profile::Kind& kind) const {
  Memory memory = state_of(kind.own);
  memory.add(state_of(kind.experts));
  return memory;
}

Memory ReplicaCosts::state_of(const Weights& given) const {
  const Weights weights = held(given);
  const Sharing& sharing = sharing_of(weights);
  const double trained = trained_bytes(weights);
  const double frozen = weights.elements * request_.frozen_bytes_per_element;
  if (!is_sharded_) {
    // Replicas' sums have buffers of their own, in which one micro-batch's gradients need no copy.
    const double buckets = degrees_.replica_count() > 1 ? summed_bytes(weights) : 0;
    return {.weights = weights.bytes,
            .gradients = buckets + (buckets > 0 && !accumulates_ ? 0 : trained),
            .optimizer = 2 * trained,
            .frozen_models = frozen};
  }
  const bool is_elsewhere = request_.offloads_parameters && device_.is_accelerator();
  const double share = is_elsewhere ? 0 : 1.0 / sharing.shards;
  const double shard = stored_bytes(weights) * share;
  return {.weights = zero_stage_ == 3 ? shard : weights.bytes + (is_shard_apart() ? shard : 0),
          .gradients = zero_stage_ == 1 && accumulates_ ? summed_bytes(weights) : trained * share,
          .optimizer = 2 * trained * share,
          .frozen_models = frozen * share};
}

Seconds ReplicaCosts::once_for(const Profile::Kind& kind, const StageCost& cost) const {
  Seconds seconds = once_for(kind.own, cost);
  if (kind.experts.count > 0) seconds.add(once_for(kind.experts, cost));
  return seconds;
}

Seconds ReplicaCosts::once_for(const Weights& given, const StageCost& cost) const {
  const Weights weights = held(given);
  const Sharing& sharing = sharing_of(weights);
  Seconds seconds;
  const bool overlaps = software_.overlaps_all_sums || counts_.sums_early;
  const double backward = overlaps ? cost.time_of(Work::kBackward) : 0;
  const double own = summed_bytes(weights) / sharing.shards;
  const double sum =
      sharing.sum.latency_seconds * own / kBucketBytes + sharing.sum.transfer_seconds * own;
  if (is_sharded_) {
    seconds.data_parallel = counts_.unit.step_gathers * gather_seconds(weights, cost.forward) +
                            counts_.unit.step_reductions * scatter_seconds(weights, backward) +
                            exposed(sum, software_.overlaps_all_sums ? backward : 0);
  } else if (sharing.copies > 1) {
    seconds.data_parallel =
        exposed(sum, backward) + stream_seconds(weights.trained_bytes + own, device_);
  }
  seconds.tensor_parallel = tensor_sum_.transfer_seconds * weights.pending_bytes / sharing.shards;
  const double traffic = software_.optimizer_passes * trained_bytes(weights) / sharing.shards;
  // The host's memory is about as much faster than the link to it as a copy has passes.
  const bool is_on_host = request_.offloads_parameters && device_.is_accelerator();
  seconds.optimizer =
      weights.count * software_.seconds_per_parameter +
      (is_on_host ? offload_seconds(traffic / 2) : traffic / device_.memory_bytes_per_second);
  return seconds;
}

double ReplicaCosts::exchange_seconds(const Weights& weights) const {
  return weights.trained_bytes == 0 ? 0 : send_.seconds(summed_bytes(weights) / of_others_.shards);
}

double ReplicaCosts::transfer_seconds(double bytes) const {
  if (!software_.splits_transfers) return send_.seconds(bytes);
  return send_.seconds(bytes / degrees_.tp) + tensor_sum_.seconds(bytes / 2);
}

double ReplicaCosts::loss_exchange_seconds(double bytes) const {
  const AxisPlace replicas =
      arrangement_.place_in_shard_axis(degrees_.replica_count(), degrees_.cp);
  return cost_along(StepKind::kAllGather, replicas, request_.cluster.network).seconds(bytes);
}

double ReplicaCosts::agreement_seconds() const {
  return counts_.agreements *
         (std::max({of_others_.gather.latency_seconds, of_others_.sum.latency_seconds,
                    tensor_sum_.latency_seconds, send_.latency_seconds}) +
          (degrees_ == Degrees{} ? 0 : software_.seconds_per_collective));
}

}  // namespace shardwright
