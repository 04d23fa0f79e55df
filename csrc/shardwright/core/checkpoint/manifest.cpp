#include "shardwright/core/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>

#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/checkpoint/layout_json.h"
#include "shardwright/core/checkpoint/safetensors.h"
#include "shardwright/core/checkpoint/values.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// "shard-<mark>-<rank>.safetensors"
constexpr std::string_view kShardPrefix = "shard-";
constexpr std::string_view kShardSuffix = ".safetensors";
constexpr size_t kShardRankAt = kShardPrefix.size() + 17;

// Version 1 lists each block and each piece, so an honest manifest grows with the shards: that of
// 405 billion parameters with AdamW's state has about a ten-thousandth of their bytes.
constexpr uintmax_t kMostManifestMegabytes = 32;
constexpr uintmax_t kShardBytesPerManifestByte = 100;
constexpr const char* kLimitVariable = "SHARDWRIGHT_MAX_FILE_MB";

// Release 0.1.0 wrote manifests of any size, so the user can raise the limit.
uintmax_t most_manifest_megabytes() {
  const char* const given = std::getenv(kLimitVariable);
  const std::string text = given == nullptr || *given == '\0' ? "0" : given;
  const char* const end = std::to_address(text.end());
  uint32_t megabytes = 0;
  const auto [rest, error] = std::from_chars(text.data(), end, megabytes);
  if (error != std::errc() || rest != end)
    fail(kLimitVariable, " must be a whole number of megabytes, not '", text, "'");
  return std::max<uintmax_t>(kMostManifestMegabytes, megabytes);
}

void expect_manifest_size(const std::string& name, uintmax_t bytes, uintmax_t shard_bytes,
                          const char* remedy) {
  const uintmax_t most = most_manifest_megabytes();
  if (bytes <= most * 1'000'000 + shard_bytes / kShardBytesPerManifestByte) return;
  fail(name, " is too large for a manifest: it has ", bytes / 1'000'000, " MB, and the limit is ",
       most, " MB plus a hundredth of the checkpoint's shards. ", remedy, " set ", kLimitVariable,
       "=", bytes / 1'000'000 + 1, " or more");
}

uintmax_t shard_bytes_in(const std::filesystem::path& folder) {
  uintmax_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_shard_file_name(entry.path().filename().string()) && entry.is_regular_file())
      bytes += entry.file_size();
  }
  return bytes;
}

// Prints the entries one by one, since a copy of a large manifest's values takes seconds.
std::string checksum_of_entries(const Json::Members& entries) {
  std::string text;
  for (const auto& [key, value] : entries) {
    if (key == "checksum") continue;
    text.append(text.empty() ? "{" : ",").append(Json(key).dump()).append(":").append(value.dump());
  }
  return checksums_to_hex({crc32c(text.append("}"))});
}

void parse_shard_files(Manifest& manifest, const Json& files) {
  for (const auto& [name, fields] : files.members()) {
    if (!is_shard_file_name(name))
      fail("it lists ", Json(name).excerpt(), ", which is not the name of a shard in its folder");
    const bool has_blocks = manifest.version == 1;
    ShardFile file{
        name, fields.member("bytes").count(), fields.member("header_bytes").count(),
        checksums_from_hex(fields.member(has_blocks ? "checksums" : "header_checksum").string())};
    const int64_t count = has_blocks ? block_count(file.bytes, manifest.block_bytes) : 1;
    if (std::ssize(file.checksums) != count || file.header_bytes > file.bytes)
      fail("the size of ", name, " does not fit its checksums");
    manifest.file_by_rank[std::stoi(name.substr(kShardRankAt))] = manifest.files.size();
    manifest.files.push_back(std::move(file));
  }
}

Region region_from_json(const Json& json) {
  Region region;
  for (const Json& dim : json.items()) {
    std::vector<Range>& ranges = region.emplace_back();
    for (const Json& range : dim.items())
      ranges.push_back({range.item(0).count(), range.item(1).count()});
  }
  return region;
}

template <typename ParseRest>
void parse_stored_tensors(Manifest& manifest, const Json& tensors, const ParseRest& parse_rest) {
  for (const auto& [name, fields] : tensors.members()) {
    StoredTensor tensor{name, fields.member("dtype").string()};
    try {
      tensor.shape = fields.member("shape").counts();
      checked_element_count(tensor.shape);
      parse_rest(tensor, fields);
    } catch (const Error& error) {
      fail(name, " is not whole: ", error.what());
    }
    if (!manifest.tensor_by_name.emplace(name, manifest.tensors.size()).second)
      fail("two tensors are called ", name);
    manifest.tensors.push_back(std::move(tensor));
  }
}

void parse_manifest_version_1(Manifest& manifest, const Json& document) {
  std::vector<std::vector<Range>> spans(manifest.files.size());
  parse_stored_tensors(
      manifest, document.member("tensors"), [&](StoredTensor& tensor, const Json& fields) {
        std::vector<Region> regions;
        for (const Json& piece : fields.member("pieces").items()) {
          tensor.pieces.push_back({static_cast<size_t>(piece.item(0).count(std::ssize(spans) - 1)),
                                   piece.item(1).count(),
                                   regions.emplace_back(region_from_json(piece.item(2)))});
        }
        check_tiling(tensor.shape, regions);
      });
  for (const StoredTensor& tensor : manifest.tensors) {
    const int64_t width = dtype_bytes(tensor.dtype);
    for (const auto& [file, offset, region] : tensor.pieces)
      spans[file].push_back({offset, offset + element_count(shape_of_region(region)) * width});
  }
  for (size_t index = 0; index < spans.size(); ++index) {
    const ShardFile& file = manifest.files[index];
    if (!spans_fill(spans[index], {file.header_bytes, file.bytes}))
      fail("its pieces do not fill ", file.name);
  }
  for (const Json& generators : document.member("random_states").items()) {
    auto& names = manifest.random_states.emplace_back();
    for (const auto& [device, state] : generators.member("dict").members())
      names[device] = manifest.tensor(state.member("tensor").string()).name;
  }
  // The C++ interface stored no random states.
  manifest.rank_count =
      static_cast<int>(std::max(manifest.random_states.size(), manifest.files.size()));
}

void parse_manifest_version_2(Manifest& manifest, const Json& document) {
  manifest.rank_count = static_cast<int>(document.member("rank_count").count(INT32_MAX));
  if (manifest.rank_count == 0) fail("it has no ranks");
  std::vector<std::shared_ptr<const Mesh>> meshes;
  for (const Json& mesh : document.member("meshes").items()) {
    meshes.push_back(
        std::make_shared<Mesh>(ints_in(mesh.member("shape")), ints_in(mesh.member("ranks"))));
  }
  std::map<std::tuple<int64_t, Shape, std::vector<int>>, LayoutRef> layouts;
  const auto layout_of = [&](const StoredTensor& tensor, const Json* number) {
    if (number == nullptr) return Layout::replicated(tensor.shape);
    LayoutRef& layout = layouts[{number->count(), tensor.shape, tensor.mesh->shape()}];
    if (!layout) {
      layout = layout_from_json(document.member("layouts").item(number->count()), tensor.shape,
                                tensor.mesh->shape());
    }
    return layout;
  };
  parse_stored_tensors(
      manifest, document.member("tensors"), [&](StoredTensor& tensor, const Json& fields) {
        tensor.mesh = meshes[fields.member("mesh").count(std::ssize(meshes) - 1)];
        tensor.layout = layout_of(tensor, fields.find("layout"));
        const int replicas = tensor.mesh->size() / position_count(tensor.layout->split_parts());
        const Json& writers = fields.member("writers");
        tensor.first_writer = static_cast<int>(writers.item(0).count(replicas - 1));
        tensor.writer_count = static_cast<int>(writers.item(1).count(replicas));
      });
  // So no tensor can claim more memory than the files have bytes.
  __int128_t room = 0;
  for (const ShardFile& file : manifest.files) room += file.bytes - file.header_bytes;
  for (const StoredTensor& tensor : manifest.tensors) {
    const int64_t bytes = element_count(tensor.shape) * dtype_bytes(tensor.dtype);
    room -= bytes;
  }
  if (room < 0) fail("its tensors are larger than its files");
}

void parse_manifest_entries(Manifest& manifest, const Json& document) {
  if (document.member("checksum") != Json(checksum_of_entries(document.members())))
    fail("it does not match its checksum");
  manifest.block_bytes = document.member("block_bytes").count(1U << 30U);
  if (manifest.block_bytes == 0) fail("its blocks have 0 bytes");
  parse_shard_files(manifest, document.member("files"));
  (manifest.version == 1 ? parse_manifest_version_1 : parse_manifest_version_2)(manifest, document);
  manifest.state = document.member("state");
  manifest.about = document.member("about");
  for (const Json* const value : {&manifest.state, &manifest.about}) {
    for_each_tensor_in(*value, "", [&](const auto&, const auto& name) { manifest.tensor(name); });
  }
  const auto& objects = manifest.about.member("dict").members();
  if (!is_dict_value(manifest.state) ||
      !std::ranges::all_of(objects, is_dict_value, &Json::Members::value_type::second)) {
    fail("its state is not a dict");
  }
}

// Numbers the layouts and the meshes, so that each is written once.
Json::Members tensor_entries_of(const Manifest& manifest) {
  Json::List meshes;
  Json::List layouts;
  std::map<const void*, int64_t> numbers;
  Json::Members tensors;
  for (const StoredTensor& tensor : manifest.tensors) {
    if (numbers.emplace(tensor.mesh.get(), meshes.size()).second) {
      meshes.push_back(Json::object({{"shape", Json::list_of(tensor.mesh->shape())},
                                     {"ranks", Json::list_of(tensor.mesh->ranks())}}));
    }
    Json::Members fields{{"dtype", tensor.dtype},
                         {"shape", Json::list_of(tensor.shape)},
                         {"mesh", numbers[tensor.mesh.get()]},
                         {"writers", Json::list({tensor.first_writer, tensor.writer_count})}};
    if (tensor.layout->is_split()) {
      if (numbers.emplace(tensor.layout.get(), layouts.size()).second)
        layouts.push_back(layout_to_json(*tensor.layout));
      fields.emplace_back("layout", numbers[tensor.layout.get()]);
    }
    tensors.emplace_back(tensor.name, Json::object(std::move(fields)));
  }
  Json::Members entries;
  entries.emplace_back("meshes", Json::list(std::move(meshes)));
  entries.emplace_back("layouts", Json::list(std::move(layouts)));
  entries.emplace_back("tensors", Json::object(std::move(tensors)));
  return entries;
}

}  // namespace

const StoredTensor& Manifest::tensor(const std::string& name) const {
  const auto found = tensor_by_name.find(name);
  if (found == tensor_by_name.end()) fail("it lacks the tensor ", name);
  return tensors[found->second];
}

std::string shard_file_name(const std::string& mark, int rank) {
  std::string digits = std::to_string(rank);
  if (digits.size() < 5) digits.insert(0, 5 - digits.size(), '0');
  return concatenate(kShardPrefix, mark, "-", digits, kShardSuffix);
}

bool is_shard_file_name(std::string_view name) {
  const size_t end = name.find_first_not_of("0123456789", kShardRankAt);
  return name.starts_with(kShardPrefix) && end >= kShardRankAt + 5 && end <= kShardRankAt + 9 &&
         name.find_first_not_of("0123456789abcdef", kShardPrefix.size()) == kShardRankAt - 1 &&
         name[kShardRankAt - 1] == '-' && name.substr(end) == kShardSuffix;
}

std::string manifest_to_text(const Manifest& manifest) {
  std::string text = "{\n";
  std::string compact = "{";
  const auto add_entry = [&](const std::string& key, const std::string& value) {
    text.append("  \"").append(key).append("\": ").append(value).append(",\n");
    compact.append("\"").append(key).append("\":").append(value).append(",");
  };
  add_entry("format", Json(std::string(kCheckpointFormat)).dump());
  add_entry("version", std::to_string(kCheckpointVersion));
  add_entry("block_bytes", std::to_string(manifest.block_bytes));
  add_entry("rank_count", std::to_string(manifest.rank_count));
  Json::Members files;
  uintmax_t shard_bytes = 0;
  for (const auto& [name, bytes, header_bytes, checksums] : manifest.files) {
    shard_bytes += bytes;
    files.emplace_back(name, Json::object({{"bytes", bytes},
                                           {"header_bytes", header_bytes},
                                           {"header_checksum", checksums_to_hex(checksums)}}));
  }
  add_entry("files", Json::object(std::move(files)).dump());
  for (const auto& [key, value] : tensor_entries_of(manifest)) add_entry(key, value.dump());
  add_entry("state", manifest.state.dump());
  add_entry("about", manifest.about.dump());
  compact.back() = '}';
  text += "  \"checksum\": \"" + checksums_to_hex({crc32c(compact)}) + "\"\n}\n";
  // What could not be loaded must not take the place of a checkpoint that can.
  expect_manifest_size("the list of the state's values", text.size(), shard_bytes,
                       "Store long lists and bytes as tensors or NumPy arrays, or");
  return text;
}

std::string read_manifest_text(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kManifestName;
  if (!is_directory(folder)) fail("there is no folder ", folder.string());
  if (!is_regular_file(path)) fail(path.string(), " is missing, so this is no whole checkpoint");
  // Listing a folder of thousands of shards is slow on a network's file system.
  if (const uintmax_t bytes = file_size(path); bytes > kMostManifestMegabytes * 1'000'000)
    expect_manifest_size(path.string(), bytes, shard_bytes_in(folder), "If it is the right file,");
  const std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read ", path.string(), ": ", std::generic_category().message(errno));
  return concatenate(file.rdbuf());
}

Manifest parse_manifest(std::string_view text, const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  Manifest manifest;
  try {
    const Json document = Json::parse(text);
    const Json* const format = document.find("format");
    if (format == nullptr || *format != Json(std::string(kCheckpointFormat)))
      fail(R"(it does not say "format": ")", kCheckpointFormat, '"');
    manifest.version = static_cast<int>(document.member("version").count(INT32_MAX));
    if (manifest.version == 1 || manifest.version == kCheckpointVersion) {
      parse_manifest_entries(manifest, document);
      return manifest;
    }
  } catch (const Error& error) {
    fail(path, " is damaged: ", error.what());
  }
  fail(path, " has format version ", manifest.version, ", and this Shardwright reads 1 and 2");
}

std::vector<int> writers_of_shard(const StoredTensor& tensor, int position) {
  const Mesh& mesh = *tensor.mesh;
  const Parts replicas = mesh.parts_besides(tensor.layout->split_parts());
  Coordinate coordinate(mesh.axis_count());
  move_to(coordinate, tensor.layout->split_parts(), position);
  std::vector<int> writers;
  for (int turn = 0; turn < tensor.writer_count; ++turn) {
    move_to(coordinate, replicas, (tensor.first_writer + turn) % position_count(replicas));
    writers.push_back(mesh.ranks_along({}, coordinate)[0]);
  }
  return writers;
}

}  // namespace shardwright
