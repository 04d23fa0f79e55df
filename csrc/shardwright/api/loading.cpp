#include <fstream>

#include "shardwright/api/stored_tensors.h"
#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/checkpoint/shards.h"

namespace shardwright::api {
namespace {

// What the checksum is of. Printing the parsed manifest again could spell a float in another way.
std::string checked_part_of(const std::string& text) {
  std::string compact;
  bool is_in_string = false;
  bool is_escaped = false;
  for (const char letter : text.substr(std::min(text.find('{'), text.size()))) {
    if (is_in_string || std::isspace(static_cast<unsigned char>(letter)) == 0) compact += letter;
    if (letter == '"' && !is_escaped) is_in_string = !is_in_string;
    is_escaped = letter == '\\' && !is_escaped;
  }
  return compact.substr(0, compact.rfind(",\"checksum\":")) + "}";
}

Json read_manifest(const std::filesystem::path& path) {
  const std::ifstream file(path);
  if (!file) fail(path, " is missing, so this is no whole checkpoint");
  const std::string text = concatenate(file.rdbuf());
  Json manifest = Json::parse(text, nullptr, false);
  if (!manifest.is_object() || manifest["format"] != kFormatName) fail(path, " is damaged");
  if (manifest["version"] != kFormatVersion) {
    fail(path, " has format version ", manifest["version"], ", and this Shardwright reads ",
         kFormatVersion);
  }
  if (manifest["checksum"] != eight_digits(crc32c(checked_part_of(text))))
    fail(path, " is damaged: it does not match its checksum");
  return manifest;
}

std::vector<CheckedFile> files_in(const Json& manifest, const std::filesystem::path& folder) {
  std::vector<CheckedFile> files;
  for (const auto& entry : manifest.at("files").items()) {
    CheckedFile& file = files.emplace_back(folder / entry.key(), entry.value().at("bytes"),
                                           manifest.at("block_bytes"));
    const std::string digits = entry.value().at("checksums");
    if (!is_shard_name(entry.key()) || file.block_bytes <= 0 || file.block_bytes > INT32_MAX ||
        file.bytes < 0 || std::ssize(digits) / 8 != (file.bytes - 1) / file.block_bytes + 1) {
      fail("its manifest is damaged at ", entry.key());
    }
    for (size_t at = 0; at < digits.size(); at += 8)
      file.checksums.push_back(std::stoul(digits.substr(at, 8), nullptr, 16));
  }
  return files;
}

// Null if the state has no tensor there.
const Json* entry_at(const Json& manifest, const std::string& path) {
  const Json* place = &manifest.at("state");
  std::istringstream levels(path);
  for (std::string level; std::getline(levels, level, '/');) {
    if (!place->contains("dict") || !place->at("dict").contains(level)) return nullptr;
    place = &place->at("dict").at(level);
  }
  return place->contains("tensor")
             ? &manifest.at("tensors").at(place->at("tensor").get<std::string>())
             : nullptr;
}

void want(ShardReader& reader, const Json& manifest, const std::string& path,
          const at::Tensor& target) {
  const Json* const entry = entry_at(manifest, path);
  if (entry == nullptr) fail("it has no tensor ", path);
  if (entry->at("shape") != Json(target.sizes().vec()) ||
      entry->at("dtype") != name_of_type(target.scalar_type())) {
    fail(path, " is stored as ", entry->at("dtype").get<std::string>(), " ", entry->at("shape"),
         ", but is ", name_of_type(target.scalar_type()), " ", target.sizes(), " here");
  }
  std::vector<ShardReader::StoredRegion> stored;
  std::vector<Region> regions;
  for (const Json& piece : entry->at("pieces")) {
    if (piece.at(1) < 0) fail("its manifest is damaged at ", path);
    stored.push_back({piece.at(0), piece.at(1), regions.emplace_back(region_in(piece.at(2)))});
  }
  check_tiling(target.sizes().vec(), regions);
  reader.want(target, stored);
}

}  // namespace

void load_tensors(
    const Job& job, const std::filesystem::path& folder,
    const std::function<Tensors(const std::function<bool(const std::string&)>&)>& wanted) {
  const std::string use = "load " + folder.string();
  std::unique_ptr<ShardReader> reader;
  agree(job, use, [&] {
    const Json manifest = read_manifest(folder / kManifestName);
    reader = std::make_unique<ShardReader>(files_in(manifest, folder));
    const auto has = [&](const std::string& path) { return entry_at(manifest, path) != nullptr; };
    for (const auto& [path, target] : wanted(has)) want(*reader, manifest, path, target);
    return reader->verify();
  });
  agree(job, use, [&] {
    reader->read();
    return nullptr;
  });
}

}  // namespace shardwright::api
