#include "shardwright/core/checkpoint/safetensors.h"

#include <algorithm>
#include <map>

#include "shardwright/core/error.h"

namespace shardwright {

int64_t dtype_bytes(const std::string& dtype) {
  static const std::map<std::string, int64_t> widths{
      {"F64", 8}, {"I64", 8},  {"U64", 8},     {"C64", 8},    {"F32", 4}, {"I32", 4},
      {"U32", 4}, {"F16", 2},  {"BF16", 2},    {"I16", 2},    {"U16", 2}, {"I8", 1},
      {"U8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}};
  const auto found = widths.find(dtype);
  if (found == widths.end()) fail(Json(dtype).excerpt(), " is not a dtype");
  return found->second;
}

std::string safetensors_header(const std::vector<SafetensorsEntry>& entries,
                               Json::Members metadata) {
  metadata.emplace_back("format", std::string("pt"));
  Json::Members members{{"__metadata__", Json::object(std::move(metadata))}};
  int64_t end = 0;
  for (const auto& [key, dtype, shape] : entries) {
    const int64_t begin = std::exchange(end, end + element_count(shape) * dtype_bytes(dtype));
    members.emplace_back(key, Json::object({{"dtype", dtype},
                                            {"shape", Json::list_of(shape)},
                                            {"data_offsets", Json::list({begin, end})}}));
  }
  std::string header = Json::object(std::move(members)).dump();
  const int64_t length = round_up(std::ssize(header), sizeof(int64_t));
  header.resize(length, ' ');
  return header.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
}

Json parse_safetensors_header(std::string_view header) {
  return Json::parse(header.substr(std::min(header.size(), sizeof(int64_t))));
}

bool spans_fill(std::vector<Range> spans, Range whole) {
  std::ranges::sort(spans, {}, [](Range span) { return std::pair(span.begin, span.end); });
  for (const Range& span : spans) {
    if (span.begin != std::exchange(whole.begin, span.end)) return false;
  }
  return whole.size() == 0;
}

}  // namespace shardwright
