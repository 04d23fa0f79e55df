#include "shardwright/core/checkpoint/values.h"

#include <unordered_map>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// A list, a tuple or a dict, as its entries by key. Any other value has no `kind`.
struct Container {
  std::string kind;
  std::vector<std::pair<std::string, const Json*>> entries;

  bool is_sequence() const { return kind == "list" || kind == "tuple"; }
  bool merges_with(const Container& other) const {
    return !kind.empty() && kind == other.kind &&
           (!is_sequence() || entries.size() == other.entries.size());
  }
};

Container container_of(const Json& value) {
  Container container;
  if (const Json* const dict = value.find("dict")) {
    container.kind = "dict";
    for (const auto& [key, entry] : dict->members()) container.entries.emplace_back(key, &entry);
  } else if (const Json* const pairs = value.find("pairs")) {
    container.kind = "pairs";
    for (const Json& pair : pairs->items())
      container.entries.emplace_back(pair.item(0).dump(), &pair.item(1));
  } else if (const Json* const items = value.is_list() ? &value : value.find("tuple")) {
    container.kind = value.is_list() ? "list" : "tuple";
    for (const Json& entry : items->items())
      container.entries.emplace_back(std::to_string(container.entries.size()), &entry);
  }
  return container;
}

Json container_value(const std::string& kind, Json::Members entries) {
  if (kind == "dict") return dict_value(std::move(entries));
  Json::List items;
  items.reserve(entries.size());
  for (auto& [key, entry] : entries)
    items.push_back(kind == "pairs" ? Json::list({Json::parse(key), entry}) : std::move(entry));
  Json list = Json::list(std::move(items));
  return kind == "list" ? list : Json::object({{kind, list}});
}

std::string path_below(const std::string& path, const std::string& key) {
  return path.empty() ? key : path + "/" + key;
}

}  // namespace

bool is_dict_value(const Json& value) {
  return value.find("dict") != nullptr || value.find("pairs") != nullptr;
}

void for_each_tensor_in(const Json& value, const std::string& path,
                        const std::function<void(const std::string&, const std::string&)>& visit) {
  if (value.is_object()) {
    if (value.members().size() != 1) fail(value.excerpt(), " is not a value");
    const auto& [kind, content] = value.members()[0];
    if (kind == "tensor" || kind == "array") visit(path, content.string());
    if (kind == "set" || kind == "counter") for_each_tensor_in(content, path, visit);
  }
  for (const auto& [key, entry] : container_of(value).entries)
    for_each_tensor_in(*entry, path_below(path, key), visit);
}

Json merge_values(const std::vector<RankValue>& values, const std::string& path) {
  const Json& first = *values[0].value;
  if (values.size() == 1) return first;
  const Container own = container_of(first);
  std::vector<std::string> keys;
  std::unordered_map<std::string, std::vector<RankValue>> by_key;
  for (const auto& [rank, value] : values) {
    const Container other = container_of(*value);
    if (!own.merges_with(other) && *value != first) {
      fail(path, " is ", first.excerpt(), " on one rank, but ", value->excerpt(), " on rank ", rank,
           ". Store what each rank has its own of under a key with the rank in it.");
    }
    for (const auto& [key, entry] : other.entries) {
      if (by_key[key].empty()) keys.push_back(key);
      by_key[key].push_back({rank, entry});
    }
  }
  if (own.kind.empty()) return first;
  Json::Members merged;
  merged.reserve(keys.size());
  for (const std::string& key : keys)
    merged.emplace_back(key, merge_values(by_key[key], path_below(path, key)));
  return container_value(own.kind, std::move(merged));
}

std::optional<Json> value_beyond(const Json& known, const Json& own) {
  if (known == own) return std::nullopt;
  const Container theirs = container_of(known);
  const Container ours = container_of(own);
  if (!theirs.merges_with(ours)) return own;
  const std::unordered_map<std::string, const Json*> by_key(theirs.entries.begin(),
                                                            theirs.entries.end());
  Json::Members beyond;
  bool has_any = false;
  for (const auto& [key, entry] : ours.entries) {
    const auto found = by_key.find(key);
    const std::optional<Json> rest =
        found == by_key.end() ? std::optional(*entry) : value_beyond(*found->second, *entry);
    has_any = has_any || rest;
    // A sequence keeps its length.
    if (rest || ours.is_sequence()) beyond.emplace_back(key, rest.value_or(*entry));
  }
  if (!has_any) return std::nullopt;
  return container_value(ours.kind, std::move(beyond));
}

}  // namespace shardwright
