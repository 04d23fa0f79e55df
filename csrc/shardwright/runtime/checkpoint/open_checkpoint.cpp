#include "shardwright/runtime/checkpoint/open_checkpoint.h"

#include <ATen/Functions.h>

#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/error.h"
#include "shardwright/runtime/checkpoint/files.h"

namespace shardwright {

OpenCheckpoint::OpenCheckpoint(std::filesystem::path folder, std::string_view text, int share,
                               int share_count)
    : folder_(std::move(folder)), manifest_(parse_manifest(text, manifest_path())) {
  for (size_t file = share; file < manifest_.files.size(); file += share_count) {
    const ShardFile& listed = manifest_.files[file];
    if (manifest_.version == 1) {
      verify_bytes(file, {{0, listed.header_bytes}});
    } else {
      FileReader(folder_, listed).read_checked({0, listed.header_bytes}, listed.checksums[0]);
    }
  }
}

const ShardIndex& OpenCheckpoint::index_of(size_t file) {
  if (const auto known = indexes_.find(file); known != indexes_.end()) return known->second;
  const ShardFile& listed = manifest_.files[file];
  FileReader reader(folder_, listed);
  const std::string_view header =
      reader.read_checked({0, listed.header_bytes}, listed.checksums[0]);
  try {
    return indexes_[file] = parse_shard_index(header, manifest_, file);
  } catch (const Error& error) {
    fail(manifest_path(), " does not fit ", listed.name, ": ", error.what());
  }
}

const std::vector<int>& OpenCheckpoint::positions_meeting(const StoredTensor& tensor,
                                                          const LayoutRef& layout,
                                                          const Coordinate& coordinate) {
  const auto [entry, is_new] = positions_.try_emplace({tensor.layout, layout, coordinate});
  if (!is_new) return entry->second;
  const Footprint wanted = footprint_of(*layout, coordinate);
  const Parts& split = tensor.layout->split_parts();
  Coordinate writer(tensor.mesh->axis_count());
  for (int position = 0; position < position_count(split); ++position) {
    move_to(writer, split, position);
    if (common_count(footprint_of(*tensor.layout, writer), wanted) > 0)
      entry->second.push_back(position);
  }
  return entry->second;
}

std::vector<StoredPiece> OpenCheckpoint::pieces_for(const StoredTensor& tensor,
                                                    const LayoutRef& layout,
                                                    const Coordinate& coordinate) {
  if (manifest_.version == 1) return tensor.pieces;
  std::vector<StoredPiece> pieces;
  std::vector<Region> regions;
  for (const int position : positions_meeting(tensor, layout, coordinate)) {
    for (const int rank : writers_of_shard(tensor, position)) {
      const auto file = manifest_.file_by_rank.find(rank);
      if (file == manifest_.file_by_rank.end()) continue;
      const auto& by_name = index_of(file->second).pieces;
      if (!by_name.contains(tensor.name)) continue;
      for (const StoredPiece& piece : by_name.at(tensor.name))
        regions.push_back(pieces.emplace_back(piece).region);
    }
  }
  try {
    check_cover(footprint_of(*layout, coordinate), regions);
  } catch (const Error& error) {
    fail(manifest_path(), " is damaged: ", tensor.name, " is not whole: ", error.what());
  }
  return pieces;
}

std::vector<StoredPiece> OpenCheckpoint::all_pieces(const StoredTensor& tensor) {
  return pieces_for(tensor, Layout::replicated(tensor.shape), {});
}

int64_t OpenCheckpoint::verify_bytes(size_t file, std::vector<Range> spans) {
  const ShardFile& listed = manifest_.files[file];
  const bool is_version_1 = manifest_.version == 1;
  const std::vector<uint32_t>& checksums =
      is_version_1 ? listed.checksums : index_of(file).checksums;
  const int64_t start = is_version_1 ? 0 : listed.header_bytes;
  const int64_t size = manifest_.block_bytes;
  std::ranges::sort(spans, {}, &Range::begin);
  FileReader reader(folder_, listed);
  int64_t bytes = 0;
  int64_t block = 0;
  for (const Range& span : spans) {
    for (block = std::max(block, (span.begin - start) / size); start + block * size < span.end;
         ++block) {
      const int64_t begin = start + block * size;
      bytes += std::ssize(
          reader.read_checked({begin, std::min(begin + size, listed.bytes)}, checksums.at(block)));
    }
  }
  return bytes;
}

int64_t OpenCheckpoint::verify_all() {
  int64_t bytes = 0;
  for (size_t file = 0; file < manifest_.files.size(); ++file) {
    verify_bytes(file, {{0, manifest_.files[file].bytes}});
    bytes += manifest_.files[file].bytes;
  }
  for (const StoredTensor& tensor : manifest_.tensors) all_pieces(tensor);
  return bytes;
}

std::map<std::string, at::Tensor> OpenCheckpoint::random_state(int rank) {
  std::map<std::string, at::Tensor> states;
  const auto read = [&](const std::string& device_type, size_t file, Range span) {
    verify_bytes(file, {span});
    const at::Tensor bytes = states[device_type] = at::empty({span.size()}, at::kByte);
    FileReader(folder_, manifest_.files[file])
        .read(span.begin, {static_cast<char*>(bytes.data_ptr()), bytes.nbytes()});
  };
  if (const auto& listed = manifest_.random_states; !listed.empty()) {
    for (const auto& [device_type, name] : listed[rank % listed.size()]) {
      const StoredTensor& tensor = manifest_.tensor(name);
      if (tensor.dtype != "U8" || tensor.pieces.size() != 1)
        fail(manifest_path(), " is damaged: ", name, " is not the state of a generator");
      const auto& [file, offset, region] = tensor.pieces[0];
      read(device_type, file, {offset, offset + element_count(tensor.shape)});
    }
  }
  if (manifest_.version == 1) return states;
  const auto file = manifest_.file_by_rank.find(rank % manifest_.rank_count);
  if (file == manifest_.file_by_rank.end()) return states;
  for (const auto& [device_type, span] : index_of(file->second).random_state)
    read(device_type, file->second, span);
  return states;
}

}  // namespace shardwright
