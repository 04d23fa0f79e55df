#include "shardwright/core/planner/program_counts.h"

#include <array>

#include "shardwright/core/schedule/patterns.h"
#include "shardwright/core/step/transfers.h"

namespace shardwright {
namespace {

UsualCounts count_sample(int zero_stage, int stage_count) {
  const Schedule schedule = named_schedule("1f1b", stage_count, stage_count, 1);
  const StepOutline outline{.paths = {{0, {{{0}, {1}, {2}}, {}, {{2}, {1}, {0}}}}},
                            .units = std::vector(3, warm_policy(zero_stage, true))};
  const StepProgram program =
      lower_step(schedule, order_transfers(schedule, StageCosts(stage_count))[0], outline);
  // The executor opens a step with an agreement of its own.
  UsualCounts counts{count_unit_traffic(program, outline).at({0, 1}), 1};
  for (const Instruction& instruction : program.instructions) {
    using enum Instruction::Kind;
    if (instruction.kind == kCompute) counts.sums_early = counts.agreements > 1;
    if (instruction.kind == kSumLoss || instruction.kind == kSumGradients) ++counts.agreements;
  }
  return counts;
}

}  // namespace

UnitPolicy warm_policy(int zero_stage, bool is_trained) {
  using enum UnitPolicy::Reduction;
  const UnitPolicy::Reduction reduction = zero_stage == 1 ? kOnce : kEachMicroBatch;
  return {is_trained ? reduction : kNone, zero_stage < 3, is_trained};
}

std::map<std::pair<int, int>, UnitCounts> count_unit_traffic(const StepProgram& program,
                                                             const StepOutline& outline) {
  std::map<std::pair<int, int>, UnitCounts> all;
  const double share = 1.0 / program.schedule.micro_batch_count;
  for (const Instruction& instruction : program.instructions) {
    if (!instruction.visits) continue;
    const bool is_forward = instruction.action.work == Work::kForward;
    for (const Visit& visit : *instruction.visits) {
      for (const int unit : visit.gathered) {
        UnitCounts& counts = all[{instruction.action.stage, unit}];
        if (outline.units[unit].stays_gathered) {
          ++counts.step_gathers;
        } else {
          (is_forward ? counts.forward_gathers : counts.backward_gathers) += share;
        }
      }
      for (const int unit : visit.reduced) {
        UnitCounts& counts = all[{instruction.action.stage, unit}];
        if (outline.units[unit].reduction == UnitPolicy::Reduction::kEachMicroBatch) {
          counts.reductions += share;
        } else {
          ++counts.step_reductions;
        }
      }
    }
  }
  return all;
}

const UsualCounts& usual_counts(int zero_stage, bool is_pipelined) {
  static const std::array known{count_sample(1, 1), count_sample(1, 2), count_sample(2, 1),
                                count_sample(2, 2), count_sample(3, 1), count_sample(3, 2)};
  return known.at(2 * (zero_stage - 1) + (is_pipelined ? 1 : 0));
}

}  // namespace shardwright
