#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "shardwright/core/shape.h"

namespace shardwright {

// A list for each mesh axis that is named. One that names no axis is under "".
using ListsByAxis = std::map<std::string, std::vector<double>>;
// std::monostate is "not set".
using SettingValue =
    std::variant<std::monostate, bool, int64_t, std::string, ListsByAxis, std::vector<Shape>>;

enum class SettingKind : uint8_t {
  kFlag,
  kInteger,
  kText,
  kPositions,
  kPercentages,
  kDatasetStrategy
};

// Fails for an unknown name, and suggests the nearest.
SettingKind kind_of_setting(const std::string& name);

// The auto-parallel settings, under MindSpore's names. It is a plain value.
class Settings {
 public:
  // Fails, and changes nothing, if a value is out of range. Values must be of their setting's kind.
  void set(const std::map<std::string, SettingValue>& values);
  const SettingValue& get(const std::string& name) const;
  bool is_set(const std::string& name) const;
  // The settings whose value is not their default.
  std::vector<std::string> changed() const;

  template <typename Value>
  Value value_or(const std::string& name, const Value& fallback) const {
    const auto* value = std::get_if<Value>(&get(name));
    return value != nullptr ? *value : fallback;
  }

 private:
  std::map<std::string, SettingValue> given_;
};

// The process's own settings. These are safe across threads.
Settings current_settings();
void update_settings(const std::map<std::string, SettingValue>& values);
void reset_settings();

}  // namespace shardwright
