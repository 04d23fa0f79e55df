#include "shardwright/core/step/lowering.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "../schedule/random_costs.h"
#include "shardwright/core/planner/program_counts.h"
#include "shardwright/core/schedule/patterns.h"
#include "shardwright/core/step/transfers.h"

namespace shardwright {
namespace {

using InstructionKind = Instruction::Kind;

struct LoweredStep {
  int zero_stage = 3;
  StepOutline outline;
  StepProgram program;
};

// Some units are frozen, some are used twice as tied weights are, and unit 0 may surround the rest.
StagePath random_path(std::mt19937& random, StepOutline& outline, int zero_stage) {
  StagePath path{.kept = random() % 3 == 0 ? UnitList{0} : UnitList{}};
  if (!path.kept.empty()) path.forward.push_back(path.kept);
  for (uint64_t sites = 1 + random() % 5; sites > 0; --sites) {
    std::set<int> units(path.kept.begin(), path.kept.end());
    if (random() % 4 == 0) units.insert(static_cast<int>(random() % outline.units.size()));
    for (uint64_t count = 1 + random() % 2; count > 0; --count) {
      units.insert(static_cast<int>(outline.units.size()));
      outline.units.push_back(warm_policy(zero_stage, random() % 5 > 0));
    }
    path.forward.emplace_back(units.begin(), units.end());
  }
  if (!path.kept.empty()) path.backward.push_back(path.kept);
  // No gradient may pass through the first site.
  path.backward.insert(path.backward.end(), path.forward.rbegin(),
                       path.forward.rend() - std::ssize(path.kept) - (random() % 4 == 0 ? 1 : 0));
  return path;
}

LoweredStep random_step(int seed) {
  std::mt19937 random(seed);
  const std::string& name = schedule_names()[random() % schedule_names().size()];
  const int ranks = 1 + static_cast<int>(random() % 3);
  const int count = 1 + static_cast<int>(random() % 5);
  const Schedule schedule =
      ranks == 1 ? single_stage_schedule(count)
                 : named_schedule(name, ranks, ranks * usual_stages_per_rank(name), count);
  const auto place = static_cast<int>(random() % ranks);
  LoweredStep step{1 + static_cast<int>(random() % 3)};
  step.outline.units = {warm_policy(step.zero_stage, true)};
  for (int stage = 0; stage < schedule.stage_count(); ++stage) {
    if (schedule.rank_of_stage[stage] == place)
      step.outline.paths[stage] = random_path(random, step.outline, step.zero_stage);
  }
  step.program = lower_step(
      schedule, order_transfers(schedule, random_costs(random, schedule.stage_count()))[place],
      step.outline);
  return step;
}

constexpr int kRandomSteps = 2000;

// Checks one pass, and updates which units are held.
void follow_pass(const Instruction& instruction, const StepOutline& outline, int zero_stage,
                 const std::set<int>& kept, std::set<int>& held) {
  const StagePath& path = outline.paths.at(instruction.action.stage);
  std::vector<UnitList> needs =
      instruction.action.work == Work::kForward ? path.forward : path.backward;
  if (instruction.action.work == Work::kWeightGradient) needs.clear();
  ASSERT_EQ(instruction.visits->size(), needs.size() + 1);
  for (size_t index = 0; index <= needs.size(); ++index) {
    const Visit& visit = (*instruction.visits)[index];
    for (const int unit : visit.freed) ASSERT_EQ(held.erase(unit), 1);
    for (const int unit : visit.gathered) ASSERT_TRUE(held.insert(unit).second);
    if (index == needs.size()) continue;
    ASSERT_EQ(visit.needed, needs[index]);
    std::set<int> wanted(visit.needed.begin(), visit.needed.end());
    // What comes next is the first visit that needs anything more.
    for (size_t next = index; next < needs.size() && wanted.size() == visit.needed.size(); ++next)
      wanted.insert(needs[next].begin(), needs[next].end());
    ASSERT_TRUE(std::ranges::includes(held, wanted));
    wanted.insert(kept.begin(), kept.end());
    ASSERT_TRUE(zero_stage < 3 || std::ranges::includes(wanted, held));
  }
}

TEST(Lowering, HoldsWhatIsNeededAndAtMostWhatIsNextOrKept) {
  for (int seed = 0; seed < kRandomSteps; ++seed) {
    SCOPED_TRACE(seed);
    const auto [zero_stage, outline, program] = random_step(seed);
    std::set<int> held;
    for (int unit = 0; unit < std::ssize(outline.units); ++unit) {
      if (zero_stage < 3 && !outline.units[unit].has_changed) held.insert(unit);
    }
    std::set<int> kept;
    for (const auto& [stage, path] : outline.paths) kept.insert(path.kept.begin(), path.kept.end());
    for (const Instruction& instruction : program.instructions) {
      if (instruction.kind != InstructionKind::kCompute) continue;
      ASSERT_NO_FATAL_FAILURE(follow_pass(instruction, outline, zero_stage, kept, held));
    }
    EXPECT_TRUE(zero_stage < 3 || held.empty());
  }
}

// Returns by unit the stages whose backward pass uses it.
std::map<int, std::set<int>> users_of_trained_units(const StepOutline& outline) {
  std::map<int, std::set<int>> users;
  for (const auto& [stage, path] : outline.paths) {
    for (const UnitList& units : path.backward) {
      for (const int unit : units) {
        if (outline.units[unit].reduction != UnitPolicy::Reduction::kNone)
          users[unit].insert(stage);
      }
    }
  }
  return users;
}

TEST(Lowering, ReducesEachGradientAfterItsLastUseAndAsOftenAsItsZeroStageSays) {
  for (int seed = 0; seed < kRandomSteps; ++seed) {
    SCOPED_TRACE(seed);
    const auto [zero_stage, outline, program] = random_step(seed);
    const std::map<int, std::set<int>> users = users_of_trained_units(outline);
    std::set<int> unreduced;
    std::map<int, int64_t> reductions;
    for (const Instruction& instruction : program.instructions) {
      if (!instruction.visits) continue;
      const bool is_backward = instruction.kind == InstructionKind::kCompute &&
                               instruction.action.work != Work::kForward;
      for (const auto& [unit, stages] : users) {
        if (is_backward && stages.contains(instruction.action.stage)) unreduced.insert(unit);
      }
      std::set<int> finished;
      for (const Visit& visit : *instruction.visits) {
        for (const int unit : visit.reduced) {
          ASSERT_EQ(unreduced.erase(unit), 1);
          finished.insert(unit);
          ++reductions[unit];
        }
        for (const int unit : visit.needed) ASSERT_FALSE(finished.contains(unit));
      }
    }
    EXPECT_TRUE(unreduced.empty());
    for (const auto& [unit, stages] : users) {
      EXPECT_EQ(reductions[unit],
                zero_stage == 1 ? 1 : std::ssize(stages) * program.schedule.micro_batch_count);
    }
  }
}

TEST(Lowering, CompletesEachTrainedUnitInThePassThatReducesItLast) {
  for (int seed = 0; seed < kRandomSteps; ++seed) {
    SCOPED_TRACE(seed);
    const auto [zero_stage, outline, program] = random_step(seed);
    std::set<int> completed;
    for (const Instruction& instruction : program.instructions) {
      if (!instruction.visits) continue;
      std::vector<int> expected;
      for (const Visit& visit : *instruction.visits) {
        for (const int unit : visit.reduced) {
          ASSERT_FALSE(completed.contains(unit));
          if (std::ranges::count(instruction.completed, unit) > 0) expected.push_back(unit);
        }
      }
      ASSERT_EQ(instruction.completed, expected);
      completed.insert(expected.begin(), expected.end());
    }
    EXPECT_EQ(completed.size(), users_of_trained_units(outline).size());
  }
}

TEST(Lowering, SumsTheLossOnceAndOnlyWhenAllForwardPassesAreDone) {
  for (int seed = 0; seed < kRandomSteps; ++seed) {
    const Instructions all = random_step(seed).program.instructions;
    const auto sum = std::ranges::find(all, InstructionKind::kSumLoss, &Instruction::kind);
    ASSERT_NE(sum, all.end()) << seed;
    ASSERT_EQ(all.back().kind, InstructionKind::kSumGradients) << seed;
    for (auto later = sum + 1; later + 1 != all.end(); ++later) {
      EXPECT_TRUE(later->kind == InstructionKind::kCompute && later->action.work == Work::kBackward)
          << seed;
    }
  }
}

TEST(Lowering, GathersAsOftenAsEachZeroStageNeeds) {
  const Schedule schedule = single_stage_schedule(4);
  for (const int zero_stage : {1, 2, 3}) {
    // Unit 0 surrounds the others, and unit 1 is frozen.
    StepOutline outline{
        .paths = {{0, {{{0}, {0, 1}, {0, 2}, {0, 3}}, {0}, {{0}, {0, 3}, {0, 2}, {0, 1}}}}},
        .units = std::vector(4, warm_policy(zero_stage, true))};
    outline.units[1] = warm_policy(zero_stage, false);
    std::vector<double> gathers(4);
    const StepProgram program = lower_step(schedule, order_transfers(schedule, {{}})[0], outline);
    for (const auto& [key, counts] : count_unit_traffic(program, outline))
      gathers[key.second] =
          counts.step_gathers + 4 * (counts.forward_gathers + counts.backward_gathers);
    // The last unit of the forward pass is the first of the backward pass.
    const std::vector<double> expected =
        zero_stage == 3 ? std::vector<double>{4, 8, 8, 4} : std::vector<double>{1, 0, 1, 1};
    EXPECT_EQ(gathers, expected) << zero_stage;
  }
}

}  // namespace
}  // namespace shardwright
