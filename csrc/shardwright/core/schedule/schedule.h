#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwright {

// A backward pass is one kBackward, or a kInputGradient and later a kWeightGradient.
enum class Work : uint8_t { kForward, kBackward, kInputGradient, kWeightGradient };

// Written as stage, letter and micro-batch: 2F0, 2B0, 2I0 and 2W0.
struct Action {
  int stage = 0;
  Work work = Work::kForward;
  int micro_batch = 0;

  bool operator==(const Action&) const = default;
};

// What each rank of a pipeline computes, in order. Ranks count from 0 along the pipeline.
struct Schedule {
  int micro_batch_count = 0;
  std::vector<int> rank_of_stage;
  std::vector<std::vector<Action>> actions;

  int rank_count() const { return static_cast<int>(actions.size()); }
  int stage_count() const { return static_cast<int>(rank_of_stage.size()); }

  // The neighbouring stage that gives an action its input, or takes its result.
  std::optional<int> source_of(const Action& action) const;
  std::optional<int> target_of(const Action& action) const;

  // Numbers the actions densely. A kInputGradient has the number of the kBackward that it replaces.
  size_t index_of(const Action& action) const;
  size_t index_count() const { return 3 * rank_of_stage.size() * micro_batch_count; }
};

std::string to_string(const Action& action);
// A line for each rank: "0F0 0F1 0B0 0B1".
std::vector<std::string> rows_of(const Schedule& schedule);
// Reads such lines, with spaces or commas between the actions. It does not check the schedule.
Schedule parse_schedule(const std::vector<std::string>& rows);

// For evaluation.
Schedule without_backward(Schedule schedule);

}  // namespace shardwright
