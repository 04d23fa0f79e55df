#include "shardwright/core/checkpoint/shard_index.h"

#include <charconv>

#include "shardwright/core/checkpoint/checksum.h"
#include "shardwright/core/checkpoint/safetensors.h"
#include "shardwright/core/error.h"

namespace shardwright {
namespace {

// `text` is a key from its last "[".
Region region_from_key(std::string_view text) {
  Region region;
  if (text == "[]") return region;
  const char* next = text.data();
  // Reads a separator, and the number after it.
  const auto take_number = [&](std::string_view separators) {
    int64_t number = -1;
    if (separators.find(*next) != std::string::npos)
      next = std::from_chars(next + 1, &text.back(), number).ptr;
    if (number < 0) fail(Json(std::string(text)).excerpt(), " is not a region");
    return number;
  };
  while (next != &text.back()) {
    if (*next != '+') region.emplace_back();
    const int64_t begin = take_number("[,+");
    region.back().push_back({begin, take_number(":")});
  }
  return region;
}

}  // namespace

std::string piece_key(const std::string& name, const Region& region) {
  std::string key = name + "[";
  for (const std::vector<Range>& ranges : region) {
    for (const Range& range : ranges)
      key += std::to_string(range.begin) + ":" + std::to_string(range.end) + "+";
    key.back() = ',';
  }
  if (!region.empty()) key.pop_back();
  return key + "]";
}

std::string random_state_key(int rank, const std::string& device_type) {
  return concatenate("random_states/", rank, "/", device_type);
}

ShardIndex parse_shard_index(std::string_view header, const Manifest& manifest, size_t file) {
  const ShardFile& listed = manifest.files[file];
  const int64_t data_bytes = listed.bytes - listed.header_bytes;
  const Json entries = parse_safetensors_header(header);
  ShardIndex index{checksums_from_hex(entries.member("__metadata__").member("checksums").string())};
  if (std::ssize(index.checksums) != block_count(data_bytes, manifest.block_bytes))
    fail("its size does not fit its checksums");
  std::vector<Range> spans;
  for (const auto& [key, fields] : entries.members()) {
    if (key == "__metadata__") continue;
    const Json& offsets = fields.member("data_offsets");
    const Range span = spans.emplace_back(listed.header_bytes + offsets.item(0).count(data_bytes),
                                          listed.header_bytes + offsets.item(1).count(data_bytes));
    const size_t bracket = key.rfind('[');
    if (bracket == std::string::npos || !key.ends_with(']')) {
      index.random_state[key.substr(key.rfind('/') + 1)] = span;
      continue;
    }
    const StoredTensor& tensor = manifest.tensor(key.substr(0, bracket));
    Region region = region_from_key(std::string_view(key).substr(bracket));
    check_region(tensor.shape, region);
    if (fields.member("dtype").string() != tensor.dtype ||
        span.size() != element_count(shape_of_region(region)) * dtype_bytes(tensor.dtype)) {
      fail(key, " has another dtype or size");
    }
    index.pieces[tensor.name].push_back({file, span.begin, std::move(region)});
  }
  if (!spans_fill(spans, {listed.header_bytes, listed.bytes})) fail("its pieces do not fill it");
  return index;
}

}  // namespace shardwright
