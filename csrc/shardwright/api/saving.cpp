#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <iomanip>
#include <random>

#include "shardwright/api/stored_tensors.h"
#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/checkpoint/shards.h"

namespace shardwright::api {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlockBytes = 1U << 18U;
constexpr int64_t kPieceBytes = 32U << 20U;

struct Piece {
  std::string name;
  Region region;
  at::Tensor data;
};

void sync_to_disk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const bool is_synced = descriptor >= 0 && fsync(descriptor) == 0;
  close(descriptor);
  if (!is_synced) fail("cannot sync ", path);
}

class Saving {
 public:
  Saving(const Tensors& tensors, const fs::path& folder)
      : tensors_(tensors), folder_(fs::absolute(folder / "").lexically_normal().parent_path()) {}

  Json list_pieces() {
    // A tensor that appears twice, as a tied weight does, has the name of its first place.
    std::map<const c10::TensorImpl*, std::string> names;
    Json listed = Json::array();
    for (const auto& [path, tensor] : tensors_) {
      const auto [entry, is_new] = names.try_emplace(tensor.unsafeGetTensorImpl(), path);
      place_in_state(path) = {{"tensor", entry->second}};
      if (!is_new) continue;
      described_[path] = {{"dtype", name_of_type(tensor.scalar_type())},
                          {"shape", tensor.sizes().vec()},
                          {"pieces", Json::array()}};
      const std::vector<Region> regions = regions_to_store(tensor, kPieceBytes, false);
      const std::vector<at::Tensor> data = data_to_store(tensor, kPieceBytes, false);
      for (size_t index = 0; index < regions.size(); ++index) {
        pieces_.push_back({path, regions[index], data[index]});
        listed.push_back(Json::array(
            {path, to_json(regions[index]), data[index].nbytes(), checksum_of(data[index])}));
      }
    }
    return {{"folder", folder_.filename()}, {"tensors", described_}, {"pieces", listed}};
  }

  std::vector<Json> choose_writers_among(const std::vector<Json>& listings) const {
    struct Held {
      Json listed;
      // By rank, its position in that rank's list.
      std::map<int, size_t> places;
    };
    std::map<std::pair<std::string, std::string>, Held> regions;
    for (int rank = 0; rank < std::ssize(listings); ++rank) {
      const Json& own = listings[rank];
      if (own["folder"] != listings[0]["folder"] || own["tensors"] != listings[0]["tensors"])
        fail("rank ", rank, " names another folder or other tensors than rank 0");
      for (size_t index = 0; index < own["pieces"].size(); ++index) {
        const Json& listed = own["pieces"][index];
        Held& held = regions.try_emplace({listed[0], listed[1].dump()}, Held{listed}).first->second;
        if (held.listed != listed)
          fail(listed[0], " counts as replicated, but has other values on rank ", rank);
        held.places[rank] = index;
      }
    }
    Shape bytes;
    std::vector<std::vector<int>> candidates;
    for (const auto& [key, held] : regions) {
      bytes.push_back(held.listed[2]);
      std::vector<int>& ranks = candidates.emplace_back();
      for (const auto& [rank, place] : held.places) ranks.push_back(rank);
    }
    std::random_device entropy;
    const Json nothing{{"staging", make_staging()},
                       {"mark", eight_digits(entropy()) + eight_digits(entropy())},
                       {"pieces", Json::array()}};
    std::vector<Json> jobs(listings.size(), nothing);
    auto region = regions.begin();
    for (const int rank : choose_writers(bytes, candidates))
      jobs[rank]["pieces"].push_back((region++)->second.places.at(rank));
    return jobs;
  }

  Json write(const Json& job, int rank) {
    staging_ = job["staging"].get<std::string>();
    std::vector<Piece> own;
    for (const Json& index : job["pieces"]) own.push_back(pieces_.at(index));
    if (own.empty()) return nullptr;
    // The widest elements first, so that each piece is aligned.
    std::ranges::stable_sort(own, {},
                             [](const Piece& piece) { return -piece.data.element_size(); });
    Json entries;
    Json places;
    std::vector<at::Tensor> data;
    size_t end = 0;
    for (const auto& [name, region, values] : own) {
      places.push_back(Json::array({name, end, to_json(region)}));
      entries[name + to_json(region).dump()] = {
          {"dtype", name_of_type(values.scalar_type())},
          {"shape", values.sizes().vec()},
          {"data_offsets", Json::array({end, end + values.nbytes()})}};
      end += values.nbytes();
      data.push_back(values);
    }
    std::string header = entries.dump();
    header.resize((header.size() + 7) / 8 * 8, ' ');
    const uint64_t length = header.size();
    header.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
    const std::string name = concatenate("shard-", job["mark"].get<std::string>(), "-",
                                         std::setw(5), std::setfill('0'), rank, ".safetensors");
    const CheckedFile file = write_checked_file(staging_ / name, header, data, kBlockBytes);
    std::string digits;
    for (const uint32_t checksum : file.checksums) digits += eight_digits(checksum);
    return {
        {"name", name},
        {"file", {{"bytes", file.bytes}, {"header_bytes", header.size()}, {"checksums", digits}}},
        {"places", places}};
  }

  // One rename decides: that of the folder if it is new, and otherwise that of the manifest.
  void commit(const std::vector<Json>& written) {
    const Json files = write_manifest(written);
    if (staging_.parent_path() != folder_) {
      sync_to_disk(staging_);
      fs::rename(staging_, folder_);
      sync_to_disk(folder_.parent_path());
      return;
    }
    for (const auto& file : files.items()) fs::rename(staging_ / file.key(), folder_ / file.key());
    sync_to_disk(folder_);
    fs::rename(staging_ / kManifestName, folder_ / kManifestName);
    sync_to_disk(folder_);
    fs::remove_all(staging_);
    for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(folder_), {})) {
      if (is_shard_name(path.filename()) && !files.contains(path.filename().string()))
        fs::remove(path);
    }
  }

 private:
  Json& place_in_state(const std::string& path) {
    Json* place = &state_;
    std::istringstream levels(path);
    for (std::string level; std::getline(levels, level, '/');) {
      if (place->contains("tensor")) fail("'", path, "' lies within another tensor's name");
      place = &(*place)["dict"][level];
    }
    return *place;
  }

  std::string make_staging() const {
    if (std::ifstream old(folder_ / kManifestName); old) {
      std::string start(200, ' ');
      old.read(start.data(), std::ssize(start));
      if (start.find(kFormatName) == std::string::npos)
        fail(folder_ / kManifestName, " is not a checkpoint's, and would be overwritten");
    }
    const fs::path staging =
        fs::exists(folder_)
            ? folder_ / ".unfinished"
            : folder_.parent_path() / ("." + folder_.filename().string() + ".unfinished");
    fs::remove_all(staging);
    fs::create_directories(staging);
    return staging;
  }

  // Returns its entry of files.
  Json write_manifest(const std::vector<Json>& written) {
    Json files = Json::object();
    for (const Json& own : written) {
      if (own.is_null()) continue;
      const std::string name = own["name"];
      if (!fs::exists(staging_ / name))
        fail("the first rank cannot see ", staging_ / name, "; all ranks must share the folder");
      for (const Json& place : own["places"]) {
        const int64_t offset = own["file"]["header_bytes"].get<int64_t>() + place[1].get<int64_t>();
        described_[place[0].get<std::string>()]["pieces"].push_back(
            Json::array({files.size(), offset, place[2]}));
      }
      files[name] = own["file"];
    }
    Json manifest{{"format", kFormatName},
                  {"version", kFormatVersion},
                  {"block_bytes", kBlockBytes},
                  {"files", files},
                  {"tensors", described_},
                  {"state", state_},
                  {"about", Json::parse(R"({"dict": {"model": {"dict": {"kind": "model"}}}})")},
                  {"random_states", Json::array()}};
    manifest["checksum"] = eight_digits(crc32c(manifest.dump(-1, ' ', true)));
    std::ofstream file(staging_ / kManifestName);
    if (!(file << manifest.dump(-1, ' ', true) << '\n' << std::flush))
      fail("cannot write ", staging_ / kManifestName);
    sync_to_disk(staging_ / kManifestName);
    return files;
  }

  const Tensors& tensors_;
  fs::path folder_;
  fs::path staging_;
  Json state_{{"dict", Json::object()}};
  Json described_ = Json::object();
  std::vector<Piece> pieces_;
};

}  // namespace

void save_tensors(const Job& job, const Tensors& tensors, const fs::path& folder) {
  const std::string use = "save " + folder.string();
  Saving saving(tensors, folder);
  const Json own = agree(
      job, use, [&] { return saving.list_pieces(); },
      [&](const std::vector<Json>& listings) { return saving.choose_writers_among(listings); });
  agree(
      job, use, [&] { return saving.write(own, job.rank()); },
      [&](const std::vector<Json>& written) {
        saving.commit(written);
        return std::vector<Json>(written.size());
      });
}

}  // namespace shardwright::api
