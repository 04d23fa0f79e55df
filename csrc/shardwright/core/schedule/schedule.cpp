#include "shardwright/core/schedule/schedule.h"

#include <algorithm>
#include <charconv>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr std::string_view kWorkLetters = "FBIW";

std::optional<int> read_index(std::string_view digits) {
  int value = 0;
  const auto parsed = std::from_chars(digits.begin(), digits.end(), value);
  if (parsed.ec != std::errc() || parsed.ptr != digits.end() || value < 0) return std::nullopt;
  return value;
}

Action parse_action(std::string_view word) {
  if (const size_t letter = word.find_first_of(kWorkLetters); letter != std::string_view::npos) {
    const std::optional<int> stage = read_index(word.substr(0, letter));
    const std::optional<int> micro_batch = read_index(word.substr(letter + 1));
    if (stage && micro_batch)
      return {*stage, static_cast<Work>(kWorkLetters.find(word[letter])), *micro_batch};
  }
  fail("cannot read '", word,
       "' as an action. Write the stage, one of F, B, I and W, and the micro-batch, as in 1F0.");
}

}  // namespace

std::optional<int> Schedule::source_of(const Action& action) const {
  const int stage = action.stage + (action.work == Work::kForward ? -1 : 1);
  if (action.work == Work::kWeightGradient || stage < 0 || stage >= stage_count()) return {};
  return stage;
}

std::optional<int> Schedule::target_of(const Action& action) const {
  const int stage = action.stage + (action.work == Work::kForward ? 1 : -1);
  if (action.work == Work::kWeightGradient || stage < 0 || stage >= stage_count()) return {};
  return stage;
}

size_t Schedule::index_of(const Action& action) const {
  const size_t kind = action.work == Work::kForward          ? 0
                      : action.work == Work::kWeightGradient ? 2
                                                             : 1;
  return 3 * (static_cast<size_t>(action.stage) * micro_batch_count + action.micro_batch) + kind;
}

std::string to_string(const Action& action) {
  return std::to_string(action.stage) + kWorkLetters[static_cast<size_t>(action.work)] +
         std::to_string(action.micro_batch);
}

std::vector<std::string> rows_of(const Schedule& schedule) {
  std::vector<std::string> rows;
  for (const std::vector<Action>& actions : schedule.actions) {
    std::string& row = rows.emplace_back();
    for (const Action& action : actions) row += (row.empty() ? "" : " ") + to_string(action);
  }
  return rows;
}

Schedule parse_schedule(const std::vector<std::string>& rows) {
  Schedule schedule;
  int action_count = 0;
  for (std::string row : rows) {
    std::ranges::replace(row, ',', ' ');
    std::istringstream words(row);
    std::vector<Action>& actions = schedule.actions.emplace_back();
    for (std::string word; words >> word; ++action_count) actions.push_back(parse_action(word));
  }
  for (int rank = 0; rank < schedule.rank_count(); ++rank) {
    for (const Action& action : schedule.actions[rank]) {
      // This also keeps a mistyped number from taking memory.
      if ((action.stage + int64_t{1}) * (action.micro_batch + int64_t{1}) > action_count) {
        fail("the schedule has ", to_string(action),
             ", but too few actions for that many stages and micro-batches");
      }
      if (action.stage >= schedule.stage_count()) schedule.rank_of_stage.resize(action.stage + 1);
      schedule.rank_of_stage[action.stage] = rank;
      schedule.micro_batch_count = std::max(schedule.micro_batch_count, action.micro_batch + 1);
    }
  }
  return schedule;
}

Schedule without_backward(Schedule schedule) {
  for (std::vector<Action>& actions : schedule.actions)
    std::erase_if(actions, [](const Action& action) { return action.work != Work::kForward; });
  return schedule;
}

}  // namespace shardwright
