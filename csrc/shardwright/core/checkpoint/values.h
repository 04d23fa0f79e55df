#pragma once

#include <functional>
#include <optional>

#include "shardwright/core/checkpoint/json.h"

// A saved state is a *value*: JSON in which an object's one key says what it stands for, as in
// {"dict": {"weight": {"tensor": "model/weight"}}}. docs/checkpoint-format.md lists the forms.

namespace shardwright {

inline Json dict_value(Json::Members members = {}) {
  return Json::object({{"dict", Json::object(std::move(members))}});
}

bool is_dict_value(const Json& value);

// Calls `visit` with the path and the name of each tensor. Fails if the value is malformed.
void for_each_tensor_in(const Json& value, const std::string& path,
                        const std::function<void(const std::string&, const std::string&)>& visit);

struct RankValue {
  int rank = 0;
  const Json* value = nullptr;
};

// Joins several ranks' values. Dicts may have different keys, as stages that were cut by hand do.
// Any other difference fails.
Json merge_values(const std::vector<RankValue>& values, const std::string& path);

// Returns the part of `own` that merging would add to `known` or would refuse, if there is any.
std::optional<Json> value_beyond(const Json& known, const Json& own);

}  // namespace shardwright
