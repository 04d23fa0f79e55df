#include "shardwright/core/schedule/patterns.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

using Actions = std::vector<Action>;

// `lead` forward passes, and then a backward and a forward pass in turn.
Actions alternate(const Actions& forward, const Actions& backward, size_t lead) {
  Actions actions;
  size_t started = 0;
  for (size_t finished = 0; finished < backward.size(); ++finished) {
    while (started < std::min(finished + lead, forward.size()))
      actions.push_back(forward[started++]);
    actions.push_back(backward[finished]);
  }
  return actions;
}

// Splits each backward pass, and lets `lag` weight gradients wait.
Actions with_late_weights(const Actions& whole, size_t lag) {
  Actions actions;
  std::deque<Action> waiting;
  for (Action action : whole) {
    if (action.work == Work::kBackward) {
      waiting.push_back({action.stage, Work::kWeightGradient, action.micro_batch});
      action.work = Work::kInputGradient;
    }
    actions.push_back(action);
    if (waiting.size() <= lag) continue;
    actions.push_back(waiting.front());
    waiting.pop_front();
  }
  actions.insert(actions.end(), waiting.begin(), waiting.end());
  return actions;
}

// Stage s is on rank s % rank_count. A rank takes a round of micro-batches through each of its
// stages in turn. Rounds are as equal as they can be, and long enough to fill the ring of ranks.
Schedule looped_schedule(int rank_count, int stage_count, int micro_batch_count,
                         int lead_per_rank) {
  const int chunks = stage_count / rank_count;
  const int rounds = std::max(micro_batch_count / rank_count, 1);
  const int longest = (micro_batch_count + rounds - 1) / rounds;
  Schedule schedule{micro_batch_count};
  for (int stage = 0; stage < stage_count; ++stage)
    schedule.rank_of_stage.push_back(stage % rank_count);
  for (int rank = 0; rank < rank_count; ++rank) {
    Actions forward;
    Actions backward;
    for (int round = 0, first = 0; round < rounds; ++round) {
      const int end = first + (micro_batch_count - first + rounds - round - 1) / (rounds - round);
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for (int micro_batch = first; micro_batch < end; ++micro_batch) {
          forward.push_back({chunk * rank_count + rank, Work::kForward, micro_batch});
          backward.push_back(
              {(chunks - 1 - chunk) * rank_count + rank, Work::kBackward, micro_batch});
        }
      }
      first = end;
    }
    const int lead = (chunks - 1) * longest + lead_per_rank * (rank_count - 1 - rank) + 1;
    schedule.actions.push_back(alternate(forward, backward, lead));
  }
  return schedule;
}

// Stage s is on rank s % rank_count too, but takes all micro-batches before the rank's next stage
// takes any (Lamy-Poirier, 2022). The backward passes mirror the forward ones.
Schedule breadth_first_schedule(int rank_count, int stage_count, int micro_batch_count) {
  Schedule schedule{micro_batch_count, {}, std::vector<Actions>(rank_count)};
  for (int stage = 0; stage < stage_count; ++stage) {
    schedule.rank_of_stage.push_back(stage % rank_count);
    for (int micro_batch = 0; micro_batch < micro_batch_count; ++micro_batch)
      schedule.actions[stage % rank_count].push_back({stage, Work::kForward, micro_batch});
  }
  for (Actions& actions : schedule.actions) {
    for (size_t index = actions.size(); index-- > 0;)
      actions.push_back({actions[index].stage, Work::kBackward, actions[index].micro_batch});
  }
  return schedule;
}

// Writes a rank's actions, and gives each the next micro-batch of its stage. Those beyond the count
// are left out, which cannot cause a deadlock.
class RowWriter {
 public:
  struct Entry {
    int stage;
    Work work;
  };
  // The weight gradient that has waited longest, of whichever stage.
  static constexpr Entry kOldestWeights{-1, Work::kWeightGradient};

  explicit RowWriter(int micro_batch_count) : micro_batch_count_(micro_batch_count) {}

  void repeat(int times, std::initializer_list<Entry> group) {
    for (int time = 0; time < times; ++time) {
      for (const Entry& entry : group) {
        const Action action = next_action(entry);
        if (action.micro_batch < micro_batch_count_) actions_.push_back(action);
      }
    }
  }

  const Actions& actions() const { return actions_; }

 private:
  Action next_action(const Entry& entry) {
    if (entry.work == Work::kWeightGradient) {
      const auto oldest = entry.stage == kOldestWeights.stage
                              ? waiting_.begin()
                              : std::ranges::find(waiting_, entry.stage, &Action::stage);
      const Action action = *oldest;
      waiting_.erase(oldest);
      return action;
    }
    const int micro_batch = next_micro_batch_[{entry.stage, entry.work == Work::kForward}]++;
    if (entry.work == Work::kInputGradient)
      waiting_.push_back({entry.stage, Work::kWeightGradient, micro_batch});
    return {entry.stage, entry.work, micro_batch};
  }

  int micro_batch_count_;
  Actions actions_;
  // By stage and direction.
  std::map<std::pair<int, bool>, int> next_micro_batch_;
  std::deque<Action> waiting_;
};

// Stages go down the ranks and come back up (Qi et al., 2024). The order is that of an endless
// stream of micro-batches with equal times, in which a rank never waits once it has begun.
Actions v_actions(int rank, int rank_count, int micro_batch_count) {
  const int down = rank;
  const int up = 2 * rank_count - 1 - rank;
  // Fewer would not fill the V.
  const int count = std::max(micro_batch_count, 2 * rank_count - 1);
  using enum Work;
  const int below = rank_count - rank;
  RowWriter row(micro_batch_count);
  row.repeat(2 * below - 1, {{down, kForward}});
  row.repeat(rank, {{up, kForward}, {down, kForward}});
  row.repeat(below, {{up, kForward}, {up, kInputGradient}, {up, kWeightGradient}});
  row.repeat(count - rank_count, {{down, kForward},
                                  {down, kInputGradient},
                                  {down, kWeightGradient},
                                  {up, kForward},
                                  {up, kInputGradient},
                                  {up, kWeightGradient}});
  row.repeat(rank, {{down, kInputGradient}, {up, kInputGradient}});
  row.repeat(below, {{down, kInputGradient}, {down, kWeightGradient}});
  row.repeat(rank, {{up, kWeightGradient}, {down, kWeightGradient}});
  return row.actions();
}

// The same V as DeepSeek's DualPipeV runs it. In the middle of the step, a forward pass of one
// stage is paired with a whole backward pass of the other. Only the two ends split backward passes.
Actions dual_pipe_actions(int rank, int rank_count, int micro_batch_count) {
  const int down = rank;
  const int up = 2 * rank_count - 1 - rank;
  const int count = std::max(micro_batch_count, 2 * rank_count);
  using enum Work;
  const int later = rank_count - 1 - rank;
  RowWriter row(micro_batch_count);
  row.repeat(2 * later, {{down, kForward}});
  row.repeat(rank + 1, {{down, kForward}, {up, kForward}});
  row.repeat(later, {{up, kInputGradient}, {up, kWeightGradient}, {up, kForward}});
  row.repeat(count - up, {{down, kForward}, {up, kBackward}, {up, kForward}, {down, kBackward}});
  row.repeat(later, {{up, kBackward}, {up, kForward}, {down, kBackward}});
  // The two stages take turns, and the second half of these passes is split.
  for (int turn = 0; turn < 2 * (rank + 1); ++turn)
    row.repeat(1, {{turn % 2 == 0 ? up : down, turn <= rank ? kBackward : kInputGradient}});
  row.repeat(later, {RowWriter::kOldestWeights, {down, kInputGradient}});
  row.repeat(rank + 1, {RowWriter::kOldestWeights});
  return row.actions();
}

Schedule v_schedule(int rank_count, int micro_batch_count, Actions (*actions_of)(int, int, int)) {
  Schedule schedule{micro_batch_count};
  for (int stage = 0; stage < 2 * rank_count; ++stage)
    schedule.rank_of_stage.push_back(std::min(stage, 2 * rank_count - 1 - stage));
  for (int rank = 0; rank < rank_count; ++rank)
    schedule.actions.push_back(actions_of(rank, rank_count, micro_batch_count));
  return schedule;
}

constexpr std::array<Pattern, 8> kPatterns{{{"gpipe", 1, false, false, true},
                                            {"1f1b"},
                                            {"zb-h1", 1, false, true},
                                            {"interleaved", 2, true},
                                            {"interleaved-zb", 2, true, true},
                                            {"zb-v", 2, false, true},
                                            {"looped-bfs", 2, true, false, true},
                                            {"dualpipe-v", 2, false, true}}};

}  // namespace

const std::vector<std::string>& schedule_names() {
  static const auto names = [] {
    std::vector<std::string> all(kPatterns.size());
    std::ranges::transform(kPatterns, all.begin(), &Pattern::name);
    return all;
  }();
  return names;
}

const Pattern& pattern_named(const std::string& name) {
  for (const Pattern& pattern : kPatterns) {
    if (name == pattern.name) return pattern;
  }
  fail("there is no schedule '", name, "'; there are ", bracketed(schedule_names()));
}

Schedule alternating_schedule(const std::vector<int>& leads, int micro_batch_count) {
  Schedule schedule{micro_batch_count};
  for (int rank = 0; rank < std::ssize(leads); ++rank) {
    Actions forward;
    Actions backward;
    for (int micro_batch = 0; micro_batch < micro_batch_count; ++micro_batch) {
      forward.push_back({rank, Work::kForward, micro_batch});
      backward.push_back({rank, Work::kBackward, micro_batch});
    }
    schedule.rank_of_stage.push_back(rank);
    schedule.actions.push_back(alternate(forward, backward, leads[rank]));
  }
  return schedule;
}

Schedule named_schedule(const std::string& name, int rank_count, int stage_count,
                        int micro_batch_count) {
  const Pattern& pattern = pattern_named(name);
  if (rank_count < 1 || micro_batch_count < 1) {
    fail("a schedule needs at least one rank and one micro-batch, not ", rank_count, " and ",
         micro_batch_count);
  }
  const bool loops = pattern.loops;
  if (loops ? stage_count < 1 || stage_count % rank_count != 0
            : stage_count != rank_count * pattern.stages_per_rank) {
    fail("the schedule '", name, "' on ", rank_count, " ranks takes ",
         loops ? "a multiple of " : "", rank_count * (loops ? 1 : pattern.stages_per_rank),
         " stages, not ", stage_count);
  }
  if (name == "zb-v") return v_schedule(rank_count, micro_batch_count, v_actions);
  if (name == "dualpipe-v") return v_schedule(rank_count, micro_batch_count, dual_pipe_actions);
  if (name == "looped-bfs")
    return breadth_first_schedule(rank_count, stage_count, micro_batch_count);
  if (name == "gpipe")
    return alternating_schedule(std::vector(rank_count, micro_batch_count), micro_batch_count);
  // The longer lead of plain interleaving hides its transfers.
  Schedule schedule =
      looped_schedule(rank_count, stage_count, micro_batch_count, name == "interleaved" ? 2 : 1);
  if (pattern.splits_backward) {
    for (int rank = 0; rank < rank_count; ++rank)
      schedule.actions[rank] = with_late_weights(schedule.actions[rank], rank);
  }
  return schedule;
}

}  // namespace shardwright
