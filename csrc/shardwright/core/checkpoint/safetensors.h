#pragma once

#include "shardwright/core/checkpoint/json.h"
#include "shardwright/core/shape.h"

// The safetensors format: a length, a JSON header, and each tensor's bytes in row-major order.

namespace shardwright {

struct SafetensorsEntry {
  std::string key;
  // Such as "F32".
  std::string dtype;
  Shape shape;
};

// Fails for a dtype that cannot be stored.
int64_t dtype_bytes(const std::string& dtype);

// Makes the start of a file in which the entries' bytes follow in this order.
std::string safetensors_header(const std::vector<SafetensorsEntry>& entries,
                               Json::Members metadata = {});

// Returns the JSON of such a header.
Json parse_safetensors_header(std::string_view header);

// Whether the spans, in some order, make up `whole` without a gap or an overlap.
bool spans_fill(std::vector<Range> spans, Range whole);

}  // namespace shardwright
