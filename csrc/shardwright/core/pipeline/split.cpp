#include "shardwright/core/pipeline/split.h"

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// Estimates are rough, and a simpler schedule has less overhead.
constexpr double kClearlyFaster = 0.98;

std::vector<int> given_cuts(const Flow& flow, const std::vector<Segment>& segments,
                            const std::vector<std::string>& paths) {
  std::vector<int> cuts;
  for (const std::string& path : paths) {
    const int cut = flow.piece_at(path);
    if (cut <= (cuts.empty() ? 0 : cuts.back()) || cut == flow.piece_count()) {
      fail("the cut before '", path,
           "' leaves a stage without parameters. Give cuts in the order in which the model runs.");
    }
    if (!segments[cut].may_begin_stage) {
      fail("cannot cut before '", path,
           "': a module is called on both sides of it, or hands a tensor over it other than by "
           "returning it");
    }
    cuts.push_back(cut);
  }
  return cuts;
}

ModelStage describe_stage(const Flow& flow, const StageChoice& choice) {
  const int first = static_cast<int>(choice.segments.begin);
  const int last = static_cast<int>(choice.segments.end);
  ModelStage stage{.parameters_read = flow.parameters_read(first, last),
                   .cost = choice.cost,
                   .fixed_bytes = choice.fixed_bytes,
                   .peak_bytes = choice.peak_bytes};
  for (int piece = first; piece < last; ++piece) stage.pieces.push_back(flow.piece(piece).path);
  for (const int piece : choice.recomputed) stage.recomputed.push_back(flow.piece(piece).path);
  if (last < flow.piece_count()) stage.sent = flow.crossing(last).value_or(std::vector<Port>{});
  return stage;
}

ModelSplit split_between(const std::set<std::string>& pieces, const Graph& graph,
                         const ModuleCalls& calls, const GraphEstimate& estimate,
                         const SplitRequest& request) {
  const Flow flow(graph, calls, pieces);
  std::vector<Segment> segments =
      segments_of(graph, flow, estimate, request.workload.device, request.state_share);
  for (int piece = 0; piece < flow.piece_count(); ++piece)
    segments[piece].is_recomputed = request.recomputed.contains(flow.piece(piece).path);
  const std::vector<int> cuts = given_cuts(flow, segments, request.cuts);

  ModelSplit split;
  for (int index = 0; index < std::ssize(request.schedules); ++index) {
    std::vector<StageChoice> choices;
    try {
      choices = choose_stages(segments, request.schedules[index], cuts, request.rank_bytes);
    } catch (const Error&) {
      // Later candidates need more memory than the first.
      if (index == 0) throw;
      continue;
    }
    StageCosts costs;
    for (const StageChoice& choice : choices) costs.push_back(choice.cost);
    const double makespan = simulate(request.schedules[index], costs).makespan();
    if (makespan >= split.makespan * kClearlyFaster) continue;
    split = {index, {}, makespan};
    for (const StageChoice& choice : choices) split.stages.push_back(describe_stage(flow, choice));
  }
  return split;
}

}  // namespace

ModelSplit split_into_stages(const Graph& graph, const ModuleCalls& calls,
                             const SplitRequest& request) {
  const int stage_count = request.schedules.at(0).stage_count();
  if (!request.cuts.empty() && std::ssize(request.cuts) + 1 != stage_count)
    fail("the schedule has ", stage_count, " stages, but the cuts make ", request.cuts.size() + 1);
  const GraphEstimate estimate = estimate_graph(graph, request.workload);
  const std::set<std::string> pieces =
      request.pieces.empty() ? choose_pieces(graph, calls, estimate, stage_count, request.cuts)
                             : request.pieces;
  ModelSplit coarse = split_between(pieces, graph, calls, estimate, request);
  if (!request.may_cut_blocks || !request.cuts.empty()) return coarse;
  try {
    const ModelSplit fine =
        split_between(parts_of_blocks(calls, pieces), graph, calls, estimate, request);
    if (fine.makespan >= coarse.makespan * kClearlyFaster) return coarse;
    // Only the blocks that are cut need to be taken apart.
    SplitRequest again = request;
    for (int stage = 1; stage < stage_count; ++stage)
      again.cuts.push_back(fine.stages[stage].pieces[0]);
    return split_into_stages(graph, calls, again);
  } catch (const Error&) {
    // It needs recomputation to fit.
    return coarse;
  }
}

}  // namespace shardwright
