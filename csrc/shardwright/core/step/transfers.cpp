#include "shardwright/core/step/transfers.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// What must have run on the same rank before an action.
std::optional<Action> predecessor_of(const Action& action) {
  if (action.work == Work::kForward) return std::nullopt;
  return Action{action.stage,
                action.work == Work::kWeightGradient ? Work::kInputGradient : Work::kForward,
                action.micro_batch};
}

// Whether the action's input is there, given the results that the rank holds.
bool has_input(const Schedule& schedule, const Action& action, const std::vector<int>& holders) {
  const std::optional<int> source = schedule.source_of(action);
  return !source || holders[schedule.index_of({*source, action.work, action.micro_batch})] ==
                        schedule.rank_of_stage[action.stage];
}

std::string describe_instruction(const Instruction& instruction) {
  const std::string action = to_string(instruction.action);
  if (instruction.kind == Instruction::Kind::kCompute) return "lacks the input of " + action;
  return instruction.kind == Instruction::Kind::kSend
             ? concatenate("sends the result of ", action, " to rank ", instruction.peer)
             : concatenate("waits for the result of ", action, " from rank ", instruction.peer);
}

}  // namespace

void check_complete(const Schedule& schedule) {
  std::vector<std::optional<Work>> done(schedule.index_count());
  bool has_backward = false;
  if (schedule.actions.empty()) fail("a schedule needs at least one rank");
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    if (schedule.actions[rank].empty()) fail("the schedule gives rank ", rank, " nothing to do");
    for (const Action& action : schedule.actions[rank]) {
      if (const int other = schedule.rank_of_stage[action.stage]; other != rank)
        fail("the schedule has stage ", action.stage, " on ranks ", rank, " and ", other);
      const std::optional<Action> before = predecessor_of(action);
      if (before && done[schedule.index_of(*before)] != before->work)
        fail("the schedule has ", to_string(action), " without ", to_string(*before), " before it");
      if (std::exchange(done[schedule.index_of(action)], action.work))
        fail("the schedule does the work of ", to_string(action), " twice");
      has_backward = has_backward || action.work != Work::kForward;
    }
  }
  for (int stage = 0; stage < schedule.stage_count(); ++stage) {
    for (int micro_batch = 0; micro_batch < schedule.micro_batch_count; ++micro_batch) {
      const bool is_split =
          done[schedule.index_of({stage, Work::kBackward, micro_batch})] == Work::kInputGradient;
      for (const auto& [work, is_needed] : {std::pair(Work::kForward, true),
                                            {Work::kBackward, has_backward},
                                            {Work::kWeightGradient, is_split}}) {
        const Action action{stage, work, micro_batch};
        if (is_needed && !done[schedule.index_of(action)])
          fail("the schedule lacks ", to_string(action));
      }
    }
  }
}

std::vector<Instructions> order_transfers(const Schedule& schedule, const StageCosts& costs) {
  check_complete(schedule);
  // Every action must take time, or it could sort before the one that it waits for.
  StageCosts positive = costs;
  double longest = 0;
  for (const StageCost& cost : costs)
    longest = std::max(longest, cost.both_passes() + cost.transfer);
  for (StageCost& cost : positive) {
    for (double* time : {&cost.forward, &cost.input_gradient, &cost.weight_gradient})
      *time += longest > 0 ? longest * 1e-6 : 1;
  }
  std::vector<TimedAction> order;
  for (const std::vector<TimedAction>& own : simulate(schedule, positive).actions)
    order.insert(order.end(), own.begin(), own.end());
  std::ranges::stable_sort(order, {}, &TimedAction::end);

  std::vector<Instructions> programs(schedule.rank_count());
  for (const TimedAction& timed : order) {
    const int rank = schedule.rank_of_stage[timed.action.stage];
    programs[rank].push_back({Instruction::Kind::kCompute, timed.action});
    const int peer =
        schedule.rank_of_stage[schedule.target_of(timed.action).value_or(timed.action.stage)];
    if (peer == rank) continue;
    programs[rank].push_back({Instruction::Kind::kSend, timed.action, peer});
    programs[peer].push_back({Instruction::Kind::kReceive, timed.action, rank});
  }
  check_transfers(schedule, programs);
  return programs;
}

void check_transfers(const Schedule& schedule, const std::vector<Instructions>& programs) {
  // Which rank has each action's result.
  std::vector<int> holders(schedule.index_count(), -1);
  std::vector<size_t> next(programs.size());
  std::vector<int> awake(programs.size());
  std::iota(awake.begin(), awake.end(), 0);
  const auto carry_out = [&](int rank) {
    const Instruction& own = programs[rank][next[rank]];
    int& holder = holders[schedule.index_of(own.action)];
    if (own.kind == Instruction::Kind::kCompute) {
      if (!has_input(schedule, own.action, holders)) return false;
      holder = rank;
      return true;
    }
    if (next[own.peer] == programs[own.peer].size()) return false;
    const Instruction& other = programs[own.peer][next[own.peer]];
    const bool sends = own.kind == Instruction::Kind::kSend;
    if (other.peer != rank || other.kind == own.kind || other.action != own.action ||
        holder != (sends ? rank : own.peer)) {
      return false;
    }
    holder = sends ? own.peer : rank;
    ++next[own.peer];
    awake.push_back(own.peer);
    return true;
  };
  while (!awake.empty()) {
    const int rank = awake.back();
    awake.pop_back();
    while (next[rank] < programs[rank].size() && carry_out(rank)) ++next[rank];
  }
  std::string stuck;
  for (size_t rank = 0; rank < programs.size(); ++rank) {
    if (next[rank] < programs[rank].size())
      stuck +=
          concatenate("\n  rank ", rank, " ", describe_instruction(programs[rank][next[rank]]));
  }
  if (!stuck.empty()) fail("the schedule would deadlock:", stuck);
}

void check_pipeline_ranks(const std::vector<int>& ranks, int job_size) {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (ranks.empty() || distinct.size() != ranks.size())
    fail("a pipeline takes one or more ranks without repeats, not ", bracketed(ranks));
  if (*distinct.begin() < 0 || *distinct.rbegin() >= job_size)
    fail("the pipeline ", bracketed(ranks), " does not fit a job of ", job_size, " ranks");
}

std::vector<std::pair<int, int>> pipeline_edges(const std::vector<int>& ranks,
                                                const std::vector<int>& rank_of_stage) {
  if (std::ssize(ranks) != std::ranges::max(rank_of_stage) + 1)
    fail("the pipeline ", bracketed(ranks), " does not have as many ranks as the schedule");
  std::set<std::pair<int, int>> edges;
  for (size_t stage = 1; stage < rank_of_stage.size(); ++stage) {
    const auto [low, high] =
        std::minmax(ranks[rank_of_stage[stage - 1]], ranks[rank_of_stage[stage]]);
    if (low != high) edges.emplace(low, high);
  }
  return {edges.begin(), edges.end()};
}

}  // namespace shardwright
