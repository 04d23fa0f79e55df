#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright {

// Computes the CRC-32C of `bytes`, going on from that of what came before them. Processors have an
// instruction for it, which zlib's CRC-32 cannot use.
uint32_t crc32c(std::string_view bytes, uint32_t before = 0);

// The same without that instruction.
uint32_t crc32c_portable(std::string_view bytes, uint32_t before = 0);

// Spells checksums with 8 hex digits each, and reads them back.
std::string checksums_to_hex(const std::vector<uint32_t>& checksums);
std::vector<uint32_t> checksums_from_hex(std::string_view digits);

inline int64_t block_count(int64_t bytes, int64_t block_bytes) {
  return (bytes + block_bytes - 1) / block_bytes;
}

}  // namespace shardwright
