#include "shardwright/core/step/lowering.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace shardwright {
namespace {

using UnitSet = std::set<int>;

// Follows which units are gathered, and which hold a gradient, from one pass to the next.
class UnitScheduler {
 public:
  UnitScheduler(const StepOutline& outline, const Instructions& order) : outline_(outline) {
    std::set<int> stages;
    for (const Instruction& instruction : std::views::reverse(order)) {
      const auto path = outline.paths.find(instruction.action.stage);
      if (instruction.kind != Instruction::Kind::kCompute || path == outline.paths.end() ||
          !stages.insert(path->first).second)
        continue;
      for (const int unit : path->second.backward | std::views::join)
        last_pass_of_unit_.try_emplace(unit, &instruction);
    }
    for (int unit = 0; unit < std::ssize(outline.units); ++unit) {
      if (outline.units[unit].stays_gathered && !outline.units[unit].has_changed)
        gathered_.insert(unit);
    }
  }

  std::shared_ptr<const Visits> visits_of(const Instruction& pass) {
    const Action& action = pass.action;
    const auto path = outline_.paths.find(action.stage);
    if (path == outline_.paths.end()) return nullptr;
    pass_ = &pass;
    Visits visits = action.work == Work::kForward ? forward_visits(path->second)
                                                  : backward_visits(path->second, action.work);
    std::shared_ptr<const Visits>& last = last_visits_[{action.stage, action.work}];
    if (!last || *last != visits) last = std::make_shared<const Visits>(std::move(visits));
    return last;
  }

  // The reductions that no pass has made.
  std::shared_ptr<const Visits> closing_visits() const {
    if (unreduced_.empty()) return nullptr;
    return std::make_shared<const Visits>(
        Visits{{.reduced = UnitList(unreduced_.begin(), unreduced_.end())}});
  }

 private:
  UnitList free_besides(const UnitList& needed, const UnitList& next) {
    UnitList freed;
    std::erase_if(gathered_, [&](int unit) {
      if (outline_.units[unit].stays_gathered || kept_.contains(unit) ||
          std::ranges::binary_search(needed, unit) || std::ranges::binary_search(next, unit))
        return false;
      freed.push_back(unit);
      return true;
    });
    return freed;
  }

  Visit visit_at(const std::vector<UnitList>& path, size_t index) {
    // A pass that returns to an outer module needs nothing new there, so it looks further ahead.
    const UnitList& needed = path[index];
    const auto ahead =
        std::find_if(path.begin() + static_cast<int64_t>(index), path.end(),
                     [&](const UnitList& later) { return !std::ranges::includes(needed, later); });
    const UnitList next = ahead == path.end() ? UnitList{} : *ahead;
    Visit visit{needed, free_besides(needed, next)};
    for (const UnitList* units : {&needed, &next}) {
      for (const int unit : *units) {
        if (gathered_.insert(unit).second) visit.gathered.push_back(unit);
      }
    }
    return visit;
  }

  // What was used last stays gathered, since the backward pass needs it first.
  Visits forward_visits(const StagePath& path) {
    Visits visits;
    for (size_t index = 0; index < path.forward.size(); ++index) {
      visits.push_back(visit_at(path.forward, index));
      std::ranges::set_intersection(path.forward[index], path.kept,
                                    std::inserter(kept_, kept_.end()));
    }
    visits.push_back({.freed = path.backward.empty() ? free_besides({}, {}) : UnitList{}});
    return visits;
  }

  // Takes those of `units` whose gradient leaves now, and leaves the others for the step's end.
  UnitList reduce(const UnitSet& units) {
    UnitList reduced;
    for (const int unit : units) {
      const UnitPolicy::Reduction reduction = outline_.units[unit].reduction;
      if (reduction == UnitPolicy::Reduction::kEachMicroBatch ||
          (reduction == UnitPolicy::Reduction::kOnce && last_pass_of_unit_.at(unit) == pass_)) {
        reduced.push_back(unit);
        unreduced_.erase(unit);
      } else if (reduction != UnitPolicy::Reduction::kNone) {
        unreduced_.insert(unit);
      }
    }
    return reduced;
  }

  Visits backward_visits(const StagePath& path, Work work) {
    // By unit, the visit after the last one that needs it. Its gradient is then complete.
    std::map<int, size_t> ends;
    for (size_t index = 0; index < path.backward.size(); ++index) {
      for (const int unit : path.backward[index]) ends[unit] = index + 1;
    }
    const bool reads_weights = work != Work::kWeightGradient;
    Visits visits;
    for (size_t index = 0; reads_weights && index < path.backward.size(); ++index) {
      for (const int unit : path.backward[index]) kept_.erase(unit);
      visits.push_back(visit_at(path.backward, index));
    }
    kept_.clear();
    visits.push_back({.freed = free_besides({}, {})});
    // A split pass reduces each unit once, with its products' share.
    if (work == Work::kInputGradient) return visits;
    std::vector<UnitSet> complete(visits.size());
    for (const auto& [unit, end] : ends) complete[reads_weights ? end : 0].insert(unit);
    for (size_t index = 0; index < visits.size(); ++index)
      visits[index].reduced = reduce(complete[index]);
    return visits;
  }

  const StepOutline& outline_;
  UnitSet gathered_;
  UnitSet kept_;
  UnitSet unreduced_;
  std::map<int, const Instruction*> last_pass_of_unit_;
  const Instruction* pass_ = nullptr;
  std::map<std::pair<int, Work>, std::shared_ptr<const Visits>> last_visits_;
};

void note_completed_units(Instructions& instructions) {
  UnitSet reduced_later;
  for (Instruction& instruction : std::views::reverse(instructions)) {
    if (!instruction.visits) continue;
    for (const Visit& visit : std::views::reverse(*instruction.visits)) {
      for (const int unit : std::views::reverse(visit.reduced)) {
        if (reduced_later.insert(unit).second && instruction.kind == Instruction::Kind::kCompute)
          instruction.completed.push_back(unit);
      }
    }
    std::ranges::reverse(instruction.completed);
  }
}

}  // namespace

StepProgram lower_step(const Schedule& schedule, const Instructions& order,
                       const StepOutline& outline) {
  using Kind = Instruction::Kind;
  // A lone stage knows the whole weight of the loss before its last backward pass, which can then
  // send finished gradients on their way.
  const bool sums_early = outline.sums_loss && schedule.stage_count() == 1 &&
                          order.back().action.work == Work::kBackward;
  UnitScheduler units(outline, order);
  Instructions instructions;
  if (outline.sends_tied_weights) instructions.push_back({Kind::kSendTiedWeights});
  for (const Instruction& instruction : order) {
    if (sums_early && &instruction == &order.back()) instructions.push_back({Kind::kSumLoss});
    instructions.push_back(instruction);
    if (instruction.kind == Kind::kCompute)
      instructions.back().visits = units.visits_of(instruction);
  }
  if (outline.sums_loss && !sums_early) instructions.push_back({Kind::kSumLoss});
  instructions.push_back({.kind = Kind::kSumGradients, .visits = units.closing_visits()});
  if (outline.sums_tied_gradients) instructions.push_back({Kind::kSumTiedGradients});
  note_completed_units(instructions);
  return {schedule, std::move(instructions)};
}

Schedule single_stage_schedule(int micro_batch_count) {
  Schedule schedule{micro_batch_count, {0}, {{}}};
  for (int micro_batch = 0; micro_batch < micro_batch_count; ++micro_batch) {
    for (const Work work : {Work::kForward, Work::kBackward})
      schedule.actions[0].push_back({0, work, micro_batch});
  }
  return schedule;
}

}  // namespace shardwright
