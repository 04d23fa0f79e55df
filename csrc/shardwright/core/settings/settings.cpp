#include "shardwright/core/settings/settings.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr int64_t kMostDevices = 1U << 20U;

struct Definition {
  SettingKind kind = SettingKind::kFlag;
  SettingValue fallback;
  // For text; none means any.
  std::vector<std::string> choices;
  int64_t least = 1;
  int64_t most = kMostDevices;
};

const std::map<std::string, Definition>& definitions() {
  using enum SettingKind;
  const auto choice = [](std::vector<std::string> choices, SettingKind kind = kText) {
    std::string first = choices[0];
    return Definition{kind, std::move(first), std::move(choices)};
  };
  static const std::map<std::string, Definition> all{
      {"parallel_mode", choice({"auto_parallel", "stand_alone", "data_parallel", "hybrid_parallel",
                                "semi_auto_parallel"})},
      {"auto_parallel_search_mode", choice({"dynamic_programming", "recursive_programming"})},
      {"sharding_propagation", {kFlag, false}},
      {"device_num", {kInteger, {}}},
      {"global_rank", {kInteger, {}, {}, 0, kMostDevices - 1}},
      {"gradients_mean", {kFlag, false}},
      {"loss_repeated_mean", {kFlag, true}},
      {"gradient_fp32_sync", {kFlag, true}},
      {"parameter_broadcast", {kFlag, false}},
      {"dataset_strategy", choice({"full_batch", "data_parallel"}, kDatasetStrategy)},
      {"full_batch", {kFlag, true}},
      {"pipeline_stages", {kInteger, {}}},
      {"grad_accumulation_step", {kInteger, int64_t{1}}},
      {"enable_parallel_optimizer", {kFlag, {}}},
      {"optimizer_weight_shard_size", {kInteger, int64_t{-1}}},
      {"optimizer_weight_shard_aggregated_save", {kFlag, false}},
      {"all_reduce_fusion_config", {kPositions, {}}},
      {"all_reduce_fusion_split_sizes", {kPercentages, {}}},
      {"enable_all_reduce_fusion", {kFlag, true}},
      {"communi_parallel_mode",
       choice({"all_group_parallel", "same_server_group_parallel", "no_group_parallel"})},
      {"enable_alltoall", {kFlag, true}},
      {"strategy_ckpt_save_file", {kText, std::string()}},
      {"strategy_ckpt_load_file", {kText, std::string()}},
      {"group_ckpt_save_file", {kText, std::string()}},
  };
  return all;
}

size_t edit_distance(const std::string& first, const std::string& second) {
  std::vector<size_t> row(second.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : first) {
    size_t diagonal = row[0]++;
    for (size_t column = 1; column < row.size(); ++column) {
      const size_t replaced = diagonal + (letter == second[column - 1] ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

const Definition& definition_of(const std::string& name) {
  if (const auto found = definitions().find(name); found != definitions().end())
    return found->second;
  const auto nearest = std::ranges::min_element(
      definitions(), {}, [&](const auto& entry) { return edit_distance(name, entry.first); });
  fail("there is no setting '", name, "'; did you mean '", nearest->first, "'?");
}

void check_list(const std::string& name, SettingKind kind, const std::vector<double>& list) {
  if (kind == SettingKind::kPositions) {
    if (list.empty() || list[0] < 0 ||
        std::ranges::adjacent_find(list, std::greater_equal()) != list.end()) {
      fail(name, " takes one or more positions from 0, ascending and without repeats, not ",
           bracketed(list));
    }
    return;
  }
  constexpr double kWhole = 100 + 1e-9;
  const bool are_positive = std::ranges::all_of(list, [](double share) { return share > 0; });
  if (list.empty() || !are_positive || std::reduce(list.begin(), list.end()) > kWhole) {
    fail(name, " takes one or more positive percentages that add up to 100 at most, not ",
         bracketed(list));
  }
}

void check_setting(const std::string& name, const SettingValue& value) {
  const Definition& definition = definition_of(name);
  if (value == definition.fallback) return;
  if (const auto* number = std::get_if<int64_t>(&value)) {
    if (*number < definition.least || *number > definition.most) {
      fail(name, " must be from ", definition.least, " to ", definition.most, ", not ", *number);
    }
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    if (!definition.choices.empty() && std::ranges::count(definition.choices, *text) == 0) {
      fail(name, " must be one of ", bracketed(definition.choices), ", not '", *text, "'");
    }
  } else if (const auto* lists = std::get_if<ListsByAxis>(&value)) {
    if (lists->empty()) fail(name, " cannot be empty");
    for (const auto& [axis, list] : *lists) check_list(name, definition.kind, list);
  } else if (const auto* parts = std::get_if<std::vector<Shape>>(&value)) {
    for (const Shape& input : *parts) {
      if (!input.empty() && std::ranges::min(input) < 1)
        fail(name, " cannot have the parts ", bracketed(input));
    }
  }
}

struct SharedSettings {
  std::mutex mutex;
  Settings settings;
};

SharedSettings& shared_settings() {
  static SharedSettings shared;
  return shared;
}

}  // namespace

SettingKind kind_of_setting(const std::string& name) { return definition_of(name).kind; }

void Settings::set(const std::map<std::string, SettingValue>& values) {
  for (const auto& [name, value] : values) check_setting(name, value);
  // These two are one setting in two spellings.
  std::map<std::string, SettingValue> all = values;
  if (const auto strategy = values.find("dataset_strategy"); strategy != values.end()) {
    const SettingValue is_full = strategy->second == SettingValue("full_batch");
    if (all.try_emplace("full_batch", is_full).first->second != is_full) {
      fail("dataset_strategy and full_batch contradict each other; give only one");
    }
  } else if (const auto full = values.find("full_batch"); full != values.end()) {
    all["dataset_strategy"] = std::get<bool>(full->second) ? "full_batch" : "data_parallel";
  }
  for (auto& [name, value] : all) {
    given_[name] = std::move(value);
    if (std::holds_alternative<std::monostate>(given_[name])) given_.erase(name);
  }
}

const SettingValue& Settings::get(const std::string& name) const {
  const auto found = given_.find(name);
  return found != given_.end() ? found->second : definition_of(name).fallback;
}

bool Settings::is_set(const std::string& name) const {
  definition_of(name);
  return given_.contains(name);
}

std::vector<std::string> Settings::changed() const {
  std::vector<std::string> names;
  for (const auto& [name, value] : given_) {
    if (value != definition_of(name).fallback) names.push_back(name);
  }
  return names;
}

Settings current_settings() {
  const std::scoped_lock lock(shared_settings().mutex);
  return shared_settings().settings;
}

void update_settings(const std::map<std::string, SettingValue>& values) {
  const std::scoped_lock lock(shared_settings().mutex);
  shared_settings().settings.set(values);
}

void reset_settings() {
  const std::scoped_lock lock(shared_settings().mutex);
  shared_settings().settings = {};
}

}  // namespace shardwright
