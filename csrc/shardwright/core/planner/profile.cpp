#include "shardwright/core/planner/profile.h"

#include <algorithm>
#include <bit>

#include "shardwright/core/planner/fused_head.h"

namespace shardwright {
namespace {

// Selective recomputation sees each operator in Python, which takes as long as this many do.
constexpr double kOperatorsPerSelection = 6;

// Adds up the nodes of one segment, in order.
class WorkCounter {
 public:
  WorkCounter(Range nodes, const Usage& usage, const Trace& trace, const JobRequest& request,
              double rows, const Arrangement& arrangement)
      : usage_(usage),
        trace_(trace),
        request_(request),
        spreading_(usage, trace, arrangement, request.cluster),
        whole_rows_(rows),
        rows_(spreading_.own_rows(rows)),
        axis_(arrangement.place_of(Axis::kTensor)),
        head_(fused_head_among(nodes, usage, trace, request, arrangement.degrees, rows_)),
        overlaps_gathers_(request.cluster.device.is_accelerator() && arrangement.degrees.cp == 1 &&
                          !usage.software.fuses_operators) {}

  void add_plain(Range nodes) {
    for (auto index = static_cast<int>(nodes.begin); index < nodes.end; ++index) {
      if (head_ && index >= head_->product) {
        add_fused(index, *head_);
        continue;
      }
      add_efforts(index, work_.weight_gradient);
      work_.kept_for_weights += trace_.nodes[index].kept_for_weight.at(rows_);
      note_peak(index, work_.kept_bytes += kept_by(index));
    }
  }

  // Its weight gradients cannot be put off, because their inputs are gone again by then.
  void add_recomputed(const ModuleCall& call, Range replayed, bool is_selective) {
    overlaps_gathers_ = overlaps_gathers_ && !is_selective;
    // Masks and rotary tables are shared with the other calls.
    double input_bytes = 0;
    for (const int value : call.inputs) {
      if (value >= 0) input_bytes = std::max(input_bytes, trace_.bytes[value].at(rows_));
    }
    double alive = work_.kept_bytes += input_bytes;
    for (auto index = static_cast<int>(call.nodes.begin); index < call.nodes.end; ++index) {
      const Effort forward = add_efforts(index, work_.input_gradient);
      const bool is_kept = is_selective && usage_.nodes[index].derivative.is_product() &&
                           !spreading_.attends_in_context(index);
      Effort again = forward;
      if (is_kept) again.operator_count = again.device_seconds = 0;
      if (index < replayed.end) work_.replay += again;
      if (is_selective)
        work_.replay.operator_count += 2 * kOperatorsPerSelection * forward.operator_count;
      if (is_kept) work_.kept_bytes += trace_.nodes[index].product.at(rows_);
      note_peak(index, alive += kept_by(index));
    }
    work_.peak_bytes = std::max(work_.peak_bytes, work_.kept_bytes);
  }

  SegmentWork finish() && {
    hide_traffic(work_.forward, beside_[0]);
    hide_traffic(work_.input_gradient, beside_[1]);
    return work_;
  }

 private:
  // One pass's gathers and reduce-scatters over tp, and the products that may run beside them.
  struct Beside {
    double gathers = 0;
    double scatters = 0;
    double products = 0;
  };

  void hide_traffic(Effort& effort, const Beside& beside) const {
    const Software& software = request_.cluster.software;
    // Our backward pass overlaps only its gathers.
    const double ours = beside.gathers + (&effort == &work_.forward ? beside.scatters : 0);
    const double hideable = software.overlaps_tensor_traffic ? beside.gathers + beside.scatters
                            : overlaps_gathers_              ? ours
                                                             : 0;
    // The first piece travels before any product can begin.
    const double later_pieces = 1 - 1.0 / axis_.size;
    effort.network_seconds -= software.overlap * later_pieces * std::min(hideable, beside.products);
    if (!software.overlaps_expert_traffic) return;
    const double hidden = software.overlap * std::min(effort.expert_seconds, effort.device_seconds);
    effort.network_seconds -= hidden;
    effort.expert_seconds -= hidden;
  }

  // The casts and views between the head and its loss happen within the loss's own passes.
  void add_fused(int index, const FusedHead& head) {
    const bool is_between = index > head.product && index < head.loss;
    if (is_between && usage_.nodes[index].derivative.keeps == Derivative::Keeps::kSelectors) return;
    // The tiles make the weight's gradient too, so it cannot be put off.
    const Effort forward = add_efforts(index, work_.input_gradient);
    if (index != head.product) return;
    work_.input_gradient.device_seconds += head.repeated_share * forward.device_seconds;
    work_.kept_bytes += kept_by(index);
    work_.peak_bytes = std::max(work_.peak_bytes, work_.kept_bytes + head.scratch_bytes);
  }

  // Returns the forward pass's.
  Effort add_efforts(int index, Effort& for_weights) {
    Effort forward;
    const auto effort_of = [&](Work pass) -> Effort& {
      if (pass == Work::kForward) return forward;
      return pass == Work::kWeightGradient ? for_weights : work_.input_gradient;
    };
    const auto beside = [&](Work pass) -> Beside& {
      return beside_[pass == Work::kForward ? 0 : 1];
    };
    const bool is_product = usage_.nodes[index].derivative.family == Derivative::Family::kProduct;
    for (const Work pass : {Work::kForward, Work::kInputGradient, Work::kWeightGradient}) {
      const Effort effort = spreading_.effort_of(index, pass, whole_rows_);
      effort_of(pass) += effort;
      if (is_product) beside(pass).products += effort.device_seconds;
    }
    for (const Collective& collective : trace_.nodes[index].collectives) {
      const double seconds = collective_seconds(collective, rows_, axis_, request_.cluster.network);
      effort_of(collective.pass) += {0, 0, seconds, 1};
      if (collective.kind == StepKind::kAllGather) beside(collective.pass).gathers += seconds;
      if (collective.kind == StepKind::kReduceScatter) beside(collective.pass).scatters += seconds;
    }
    work_.forward += forward;
    return forward;
  }

  double kept_by(int index) const {
    return trace_.nodes[index].kept.at(rows_) + spreading_.kept_bytes(index, whole_rows_);
  }

  void note_peak(int index, double kept) {
    const NodeTrace& node = trace_.nodes[index];
    Amount backward = node.backward_scratch;
    backward.fixed *= spreading_.own_share(index);
    const double scratch = std::max(node.forward_scratch.at(rows_), backward.at(rows_)) +
                           spreading_.scratch_bytes(index, whole_rows_);
    work_.peak_bytes = std::max(work_.peak_bytes, kept + scratch);
  }

  const Usage& usage_;
  const Trace& trace_;
  const JobRequest& request_;
  Spreading spreading_;
  double whole_rows_;
  double rows_;
  AxisPlace axis_;
  std::optional<FusedHead> head_;
  bool overlaps_gathers_;
  // For the forward and the backward pass.
  std::array<Beside, 2> beside_;
  SegmentWork work_;
};

}  // namespace

StageModules::StageModules(const Usage& usage, std::set<std::string> own_paths, bool is_cut)
    : paths(std::move(own_paths)), flow(usage.graph, usage.calls, paths), ports(segment_count()) {
  for (int cut = 1; is_cut && cut < flow.module_count(); ++cut) ports[cut] = flow.crossing(cut);
}

Range StageModules::nodes_of(int segment) const {
  return flow.nodes_between(segment, std::min(segment + 1, flow.module_count()));
}

void Profile::add_weight(Weights& weights, int parameter) const {
  const Graph::Value& value = usage_.graph.values[parameter];
  const auto elements =
      static_cast<double>(split_.plan.parameters[parameter]->largest_local_count());
  const double bytes = elements * value.type.element_size;
  weights.count += 1;
  weights.elements += elements;
  weights.bytes += bytes;
  if (value.is_float8 && !usage_.software.shares_casts) weights.spared_bytes += bytes - elements;
  if (!value.is_trained) return;
  weights.trained_elements += elements;
  weights.trained_bytes += bytes;
  if (!split_.trace.pending_gradients[parameter].empty()) weights.pending_bytes += bytes;
}

Weights Profile::weights_of(const std::vector<int>& parameters) const {
  Weights weights;
  for (const int parameter : parameters) add_weight(weights, parameter);
  if (usage_.values[parameters.at(0)].is_expert) weights.expert_count = usage_.expert_count;
  return weights;
}

Profile::Profile(const Usage& usage, const TensorSplit& split, const StageModules& modules,
                 const JobRequest& request)
    : usage_(usage),
      split_(split),
      modules_(modules),
      request_(request),
      segments_(modules.segment_count()) {
  find_asked_calls();
  std::vector<int> first_reader(split.plan.parameters.size(), -1);
  std::map<uint64_t, int> known;
  for (int segment = 0; segment < std::ssize(segments_); ++segment)
    add_segment(segment, first_reader, known);
}

// A module that is cut is recomputed one stage module at a time.
void Profile::find_asked_calls() {
  const ModuleCalls& calls = usage_.calls;
  const std::vector<int>& modules = modules_.flow.module_calls();
  std::vector<bool> is_asked(calls.size());
  std::vector<bool> is_covered(calls.size());
  size_t begun = 0;
  for (int call = 1; call < std::ssize(calls); ++call) {
    const ModuleCall& own = calls[call];
    if (begun < modules.size() && modules[begun] == call) ++begun;
    is_asked[call] = is_asked[own.parent] || request_.recomputed.contains(own.path) ||
                     (own.is_block && own.is_checkpointed);
    const int segment = std::max(static_cast<int>(begun), 1) - 1;
    const bool fits = own.nodes.end <= modules_.nodes_of(segment).end;
    is_covered[call] = is_covered[own.parent] || (is_asked[call] && fits);
    if (is_covered[call] && !is_covered[own.parent]) segments_[segment].asked.push_back(call);
  }
}

void Profile::add_segment(int segment, std::vector<int>& first_reader,
                          std::map<uint64_t, int>& known) {
  Member& member = segments_[segment];
  const Trace& trace = split_.trace;
  const Range nodes = modules_.nodes_of(segment);
  Kind kind{segment};
  kind.experts.expert_count = usage_.expert_count;
  uint64_t hash = member.asked.size();
  for (int64_t index = nodes.begin; index < nodes.end; ++index) {
    const NodeTrace& node = trace.nodes[index];
    for (const uint64_t word :
         {std::bit_cast<uint64_t>(node.strategy.get()), node.kernels.size(),
          node.collectives.size(), std::bit_cast<uint64_t>(node.kept.at(1))}) {
      hash = mix_hash(hash, word);
    }
    for (const int value : usage_.graph.nodes[index].operands) {
      if (value >= std::ssize(first_reader) || std::ranges::count(member.parameters, value) > 0)
        continue;
      member.parameters.push_back(value);
      const bool is_own = first_reader[value] < 0;
      if (is_own) first_reader[value] = segment;
      if (!is_own) member.shares_with = first_reader[value];
      Weights& first = usage_.values[value].is_expert ? kind.experts : kind.own;
      add_weight(is_own ? first : kind.shared, value);
    }
  }
  for (const Port& port : modules_.ports[segment].value_or(std::vector<Port>{}))
    member.sent_bytes += trace.bytes[modules_.flow.value_at(port)];
  kind.is_block = modules_.flow.module_count() > 0 && modules_.flow.stage_module(segment).is_block;
  kind.may_be_recomputed = request_.may_recompute && member.asked.empty() && kind.is_block;
  hash = mix_hash(hash, std::bit_cast<uint64_t>(kind.own.bytes + kind.experts.bytes));
  const auto [entry, is_new] = known.try_emplace(hash, kinds_.size());
  if (is_new) kinds_.push_back(kind);
  ++kinds_[member.kind = entry->second].count;
}

std::vector<int> Profile::recomputed_calls(int segment, Replay replay) const {
  if (replay == Replay::kAsAsked) return segments_[segment].asked;
  return {modules_.flow.module_calls()[segment]};
}

// PyTorch stops as soon as it has all that the backward pass needs.
Range Profile::replayed_part(Range nodes) const {
  if (request_.cluster.software.replays_whole_blocks) return nodes;
  while (nodes.size() > 0 && usage_.nodes[nodes.end - 1].kept.empty()) --nodes.end;
  if (nodes.size() > 0 &&
      usage_.nodes[nodes.end - 1].derivative.keeps == Derivative::Keeps::kFactors)
    --nodes.end;
  return nodes;
}

std::vector<Range> Profile::replayed_nodes(int segment, Replay replay) const {
  std::vector<Range> ranges;
  for (const int call : recomputed_calls(segment, replay))
    ranges.push_back(replayed_part(usage_.calls[call].nodes));
  return ranges;
}

SegmentWork Profile::work_of(int segment, Replay replay, double rows,
                             const Arrangement& arrangement) const {
  const bool is_selective =
      replay == Replay::kAsAsked ? request_.is_selective == true : replay == Replay::kSelective;
  const Range nodes = modules_.nodes_of(segment);
  WorkCounter counter(nodes, usage_, split_.trace, request_, rows, arrangement);
  int64_t next = nodes.begin;
  for (const int index : recomputed_calls(segment, replay)) {
    const ModuleCall& call = usage_.calls[index];
    counter.add_plain({next, call.nodes.begin});
    counter.add_recomputed(call, replayed_part(call.nodes), is_selective);
    next = call.nodes.end;
  }
  counter.add_plain({next, nodes.end});
  return std::move(counter).finish();
}

}  // namespace shardwright
