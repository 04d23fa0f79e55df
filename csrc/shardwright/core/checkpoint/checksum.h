#pragma once

#include <cstdint>
#include <string_view>

namespace shardwright {

// CRC-32C of `bytes`, going on from that of what came before them. Processors have an instruction
// for it, which zlib's CRC-32 cannot use.
uint32_t crc32c(std::string_view bytes, uint32_t before = 0);

// The same without that instruction.
uint32_t crc32c_portable(std::string_view bytes, uint32_t before = 0);

}  // namespace shardwright
