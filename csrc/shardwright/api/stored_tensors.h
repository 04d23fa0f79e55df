#pragma once

#include <nlohmann/json.hpp>

#include "shardwright/api/internals.h"
#include "shardwright/core/checkpoint/regions.h"

// Checkpoints that hold only tensors, as docs/checkpoint-format.md describes them. A name is a path
// in the state, such as "model/head.weight".

namespace shardwright::api {

using Json = nlohmann::ordered_json;

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr const char* kFormatName = "shardwright-checkpoint";
inline constexpr int kFormatVersion = 1;

// safetensors' name for it.
std::string name_of_type(at::ScalarType type);
Json to_json(const Region& region);
Region region_in(const Json& json);
std::string eight_digits(uint32_t checksum);
bool is_shard_name(const std::string& name);

// Every rank does `work`, and the first turns the results into an answer for each. If either fails
// anywhere, all ranks throw.
Json agree(const Job& job, const std::string& use, const std::function<Json()>& work,
           const std::function<std::vector<Json>(const std::vector<Json>&)>& decide = {});

void save_tensors(const Job& job, const Tensors& tensors, const std::filesystem::path& folder);
// `wanted` gives the tensors to fill. It is told whether the checkpoint has a name.
void load_tensors(
    const Job& job, const std::filesystem::path& folder,
    const std::function<Tensors(const std::function<bool(const std::string&)>&)>& wanted);

}  // namespace shardwright::api
